"""Rules out clusters where pods of the child's last attempt are stuck on a dead node.

The pods of the next attempt would have the same names, so they couldn't be created.
"""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog

_Key = tuple[tuple[str, str], ...]
"""Clusters, each with its message."""


class StuckPods(Filter[_Key]):
    severity = Severity.TEMPORARY
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> _Key | None:
        return child.stuck_pods or None

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return next((message for name, message in key if name == cluster.spec.name), None)
