"""Allows only the clusters that the workload names, in `clusterNames` or in its annotation."""

from collections.abc import Collection
from typing import NamedTuple

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog


class _Key(NamedTuple):
    names: tuple[str, ...]
    group: str
    """Empty for a plain job."""


class ClusterNames(Filter[_Key]):
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> _Key | None:
        names = child.group.cluster_names
        return _Key(names, child.group.name) if names else None

    def only(self, key: _Key) -> Collection[str]:
        return key.names

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if cluster.spec.name in key.names:
            return None
        field = key.group and f"the clusterNames of {key.group}"
        return f"not in {field or 'the annotation hyperfed.io/cluster-names'}"
