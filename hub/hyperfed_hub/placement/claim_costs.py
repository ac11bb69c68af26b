"""Finds the least quota that a child needs, which for DRA claims depends on the cluster."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import and_

from hyperfed.kinds.podsets import DEVICE_CLAIMS
from hyperfed.kinds.template import Template


def least_charge(source: Template, in_clusters: Iterable[Template]) -> Counter[str]:
    if not any(pod_set.shape.unread_claims for pod_set in source.pod_sets()):
        return source.requests
    known = [each.requests for each in in_clusters if DEVICE_CLAIMS not in each.requests]
    return reduce(and_, known) if known else source.requests
