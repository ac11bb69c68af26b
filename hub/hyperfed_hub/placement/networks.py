"""Groups clusters by network, since the children of one process group must reach each other."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.placement.request import GangRequest


class Network(NamedTuple):
    clusters: frozenset[str] | None = None
    """None allows every cluster."""
    max_clusters: int = UNLIMITED


def networks_to_try(request: GangRequest, clusters: Mapping[str, ClusterSpec]) -> list[Network]:
    """First any single cluster, and then each declared network, smallest first."""
    if not request.gang.one_network or request.growth:
        return [Network()]
    networks = defaultdict(set)
    for name, cluster in clusters.items():
        if cluster.network:
            networks[cluster.network].add(name)
    used = {child.cluster for child, _ in request.placed}
    shared = [sorted(names) for names in networks.values() if len(names) > 1 and used <= names]
    shared.sort(key=lambda names: (len(names), names))
    return [Network(max_clusters=1), *(Network(frozenset(names)) for names in shared)]
