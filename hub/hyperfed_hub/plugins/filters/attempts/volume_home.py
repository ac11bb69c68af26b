"""Keeps a child in the cluster that has the volume claim which it has already used."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog


class VolumeHome(Filter[str]):
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> str | None:
        return child.volume_home or None

    def check(self, key: str, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if cluster.spec.name == key:
            return None
        return f"its volumeClaim is in {key}; delete it there to start afresh"
