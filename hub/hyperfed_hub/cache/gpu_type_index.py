"""Knows which GPU types and sizes of nodes the fleet has, without a look at every cluster."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.gpu_counts import NodeSize, node_sizes
from hyperfed_hub.cache.node_table import NodeTable

T = TypeVar("T", bound=Hashable)


class _Index(ABC, Generic[T]):
    """The union of what `read` finds in each cluster's nodes."""

    def __init__(self) -> None:
        self._by_cluster: dict[str, Counter[T]] = {}
        self._clusters_with = Counter[T]()
        self._seen = 0

    @staticmethod
    @abstractmethod
    def read(table: NodeTable) -> Iterable[T]: ...

    @classmethod
    def of(cls, members: Mapping[str, ClusterInfo]) -> Collection[T]:
        if not isinstance(members, ClusterIndex):
            return {each for member in members.values() for each in cls.read(member.table)}
        if cls not in members.caches:
            members.caches[cls] = cls()
        index: _Index[T] = members.caches[cls]
        return index._current(members)

    def _current(self, members: ClusterIndex) -> Collection[T]:
        changes = members.changelog.nodes
        for name in changes.since(self._seen):
            self._clusters_with -= self._by_cluster.pop(name, Counter())
            if member := members.get(name):
                self._by_cluster[name] = Counter(self.read(member.table))
                self._clusters_with += self._by_cluster[name]
        self._seen = changes.count
        return self._clusters_with.keys()


class _GpuTypes(_Index[str]):
    @staticmethod
    def read(table: NodeTable) -> Iterable[str]:
        return table.gpu_types.keys()


class _NodeSizes(_Index[NodeSize]):
    read = staticmethod(node_sizes)


def gpu_types_in(members: Mapping[str, ClusterInfo]) -> Collection[str]:
    """The types of these clusters' nodes, and of those that their autoscalers could add."""
    return _GpuTypes.of(members)


def node_sizes_in(members: Mapping[str, ClusterInfo]) -> frozenset[NodeSize]:
    """As `gpu_types_in`, with each type's resource and the GPUs of its nodes."""
    return frozenset(_NodeSizes.of(members))
