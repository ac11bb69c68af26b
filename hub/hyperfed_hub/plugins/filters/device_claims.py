"""Rules out a fleet file's clusters that have no accelerators for a child's resource claims.

A fleet file lists no claims or devices, so its accelerators stand in for them.
"""

from hyperfed.quantity import accelerators_among
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.model.reports import CLAIM_KINDS
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class DeviceClaims(Filter[bool]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.NODES})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> bool | None:
        return any(ref.kind in CLAIM_KINDS for ref in child.template.references) or None

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        from_file = cluster.ready and cluster.fixtures is None
        if from_file and not accelerators_among(+cluster.table.totals):
            return "has no accelerators for its resourceClaims"
        return None
