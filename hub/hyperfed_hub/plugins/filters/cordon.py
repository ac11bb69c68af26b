"""Rules out clusters that are cordoned, being drained, evicted or not yet confirmed."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class Cordon(Filter[bool]):
    severity = Severity.TEMPORARY
    retry_on = frozenset({EventKind.CLUSTER})

    def key(self, child: ChildInfo) -> bool:
        return True

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        spec = cluster.spec
        if spec.unconfirmed:
            return (
                "is unconfirmed since the hub's store was replaced; see `hyperfed cluster confirm`"
            )
        if not spec.cordoned:
            return None
        if spec.evicted:
            return "is evicted"
        return "is being drained" if spec.draining else "is cordoned"
