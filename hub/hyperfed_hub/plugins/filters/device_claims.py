"""Rules out clusters that can't serve a child's DRA claims, whatever devices they have free."""

from hyperfed.dra.inventory import INVENTORY
from hyperfed.quantity import accelerators_among
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.dra.resolution import NO_DRA, resolve
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.plugins.mutators.device_claims import Claims, claims_of
from hyperfed_hub.policy.catalog import Catalog


class DeviceClaims(Filter[Claims]):
    severity = Severity.LACKING
    retry_on = frozenset(
        {EventKind.AGENT, EventKind.NODES, EventKind.MEMBER_OBJECTS, EventKind.HUB_OBJECTS}
    )
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> Claims | None:
        return claims_of(child.template)

    def check(self, key: Claims, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        found, fixtures = resolve(key, cluster, catalog), cluster.fixtures
        if fixtures is None:
            # A fleet file has no claims, so one that isn't given may be for any accelerator.
            able = INVENTORY in cluster.contents or accelerators_among(+cluster.table.totals)
            if found.unread and not able:
                return "has no accelerators for its resourceClaims"
            return found.obstacle
        if trouble := fixtures.get(INVENTORY):
            return trouble if found.obstacle or found.unread else None
        if found.obstacle == NO_DRA:
            return f"{NO_DRA}: it doesn't serve resource.k8s.io, or its agent is too old"
        # `ReferencedObjects` names those that are missing or have an obstacle.
        unread = [ref for ref in found.unread if fixtures.get(ref) == ""]
        return found.obstacle or "; ".join(f"reports its {r.kind} {r.name} empty" for r in unread)
