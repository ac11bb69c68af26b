"""Rules out clusters whose agent is not connected, or reports that it can't take new work."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class AgentHealth(Filter[bool]):
    severity = Severity.TEMPORARY
    retry_on = frozenset({EventKind.AGENT})

    def key(self, child: ChildInfo) -> bool:
        return True

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.connected:
            return "its agent is not connected"
        if cluster.info.trouble:
            return f"its agent can't read the API server: {cluster.info.trouble}"
        if cluster.info.journal_trouble:
            return f"its agent {cluster.info.journal_trouble}"
        return None
