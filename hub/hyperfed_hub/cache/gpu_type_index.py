"""Knows which GPU types the fleet has, without a look at every cluster."""

from collections import Counter
from collections.abc import Collection, Mapping

from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.cluster_info import ClusterInfo


class _GpuTypeIndex:
    def __init__(self) -> None:
        self._by_cluster: dict[str, Counter[str]] = {}
        self._clusters_with = Counter[str]()
        self._seen = 0

    def current(self, members: ClusterIndex) -> Collection[str]:
        changes = members.changelog.nodes
        for name in changes.since(self._seen):
            self._clusters_with -= self._by_cluster.pop(name, Counter())
            if member := members.get(name):
                self._by_cluster[name] = Counter(member.table.gpu_types.keys())
                self._clusters_with += self._by_cluster[name]
        self._seen = changes.count
        return self._clusters_with.keys()


def gpu_types_in(members: Mapping[str, ClusterInfo]) -> Collection[str]:
    """The types of these clusters' nodes, and of those that their autoscalers could add."""
    if not isinstance(members, ClusterIndex):
        return {name for member in members.values() for name in member.table.gpu_types}
    if _GpuTypeIndex not in members.caches:
        members.caches[_GpuTypeIndex] = _GpuTypeIndex()
    index: _GpuTypeIndex = members.caches[_GpuTypeIndex]
    return index.current(members)
