"""Keeps a job with a workdir away from agents that would leave its pods waiting for it."""

from hyperfed import features
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class DeliversWorkdir(Filter[bool]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT})

    def key(self, child: ChildInfo) -> bool | None:
        return bool(child.template.workdir) or None

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        if features.WORKDIR not in cluster.info.features:
            return "its agent is too old to deliver a workdir; upgrade it"
        if features.POD_EXEC not in cluster.info.features:
            return (
                "its agent lacks the right to pods/exec, by which it delivers a workdir; "
                "its owner can grant that with the chart's value workdirAccess"
            )
        return None
