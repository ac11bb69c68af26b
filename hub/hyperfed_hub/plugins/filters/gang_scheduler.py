"""Rules out clusters that have no gang scheduler for a job that needs one.

A filter sees the template as the cluster would get it, so by then it names a scheduler if the
cluster has one.
"""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.plugins.mutators.gang_scheduler import lacks_scheduler
from hyperfed_hub.policy.catalog import Catalog


class GangScheduler(Filter[bool]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> bool | None:
        return lacks_scheduler(child.template) or None

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        return (
            "has no gang scheduler; install Volcano or scheduler-plugins there, "
            "or do without by setting runPolicy.schedulingPolicy.minAvailable to 1"
        )
