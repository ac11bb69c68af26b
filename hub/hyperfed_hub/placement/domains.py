"""Which clusters may share a workload whose children must reach each other."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.placement.request import GangRequest


class Reach(NamedTuple):
    clusters: frozenset[str] | None = None
    """None for all."""
    most: int = UNLIMITED


def reaches(request: GangRequest, clusters: Mapping[str, ClusterSpec]) -> list[Reach]:
    """Any one cluster, and then each network, the smallest first."""
    if not request.gang.one_network or request.growth:
        return [Reach()]
    networks = defaultdict(set)
    for name, cluster in clusters.items():
        if cluster.network:
            networks[cluster.network].add(name)
    used = {child.cluster for child, _ in request.placed}
    shared = [sorted(names) for names in networks.values() if len(names) > 1 and used <= names]
    shared.sort(key=lambda names: (len(names), names))
    return [Reach(most=1), *(Reach(frozenset(names)) for names in shared)]
