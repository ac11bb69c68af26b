"""Keeps a partly finished batch Job away from agents that would run all of it again."""

from hyperfed import features
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class JobProgress(Filter[bool]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT})

    def key(self, child: ChildInfo) -> bool | None:
        return any(child.finished) or None

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if cluster.ready and features.PROGRESS not in cluster.info.features:
            return "its agent is too old to leave out what the Job has finished; upgrade it"
        return None
