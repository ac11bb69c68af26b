"""Keeps a workload out of a cluster for a while after it failed or didn't start there."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.text import timestamp
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog

_Key = tuple[tuple[str, str], ...]
"""Clusters, each with its message."""


class Avoided(Filter[_Key]):
    severity = Severity.TEMPORARY
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> _Key | None:
        if not (avoided := child.placement.gang.avoided):
            return None
        messages = (
            (name, f"is avoided until {timestamp(entry.until)}: {entry.cause}")
            for name, entry in avoided.items()
            if entry.until
        )
        return tuple(messages) or None

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return next((message for name, message in key if name == cluster.spec.name), None)
