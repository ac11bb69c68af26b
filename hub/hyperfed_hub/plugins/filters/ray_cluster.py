"""Keeps a RayJob with a `clusterSelector` to the clusters that have its RayCluster.

Agents report every RayCluster, so it is all one whether the hub placed it or the member owns it.
"""

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.ray.adapter import RAYCLUSTER_CRD, selected_cluster
from hyperfed.registry import RAYJOB
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.model.text import listed
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class HasRayCluster(Filter[Ref]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.MEMBER_OBJECTS})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> Ref | None:
        return selected_cluster(child.template.manifest) if child.template.kind is RAYJOB else None

    def check(self, key: Ref, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready or (fixtures := cluster.fixtures) is None:
            return None
        if key in fixtures:
            return fixtures[key] and f"its {key.kind} {key.name} {fixtures[key]}"
        if RAYCLUSTER_CRD not in cluster.contents:
            too_old = "its agent is too old to report RayClusters; upgrade it"
            return fixtures.get(RAYCLUSTER_CRD) or too_old
        others = listed(sorted(ref.name for ref in cluster.contents if ref[:2] == key[:2]))
        lack = f"has no {key.kind} {key.name} in namespace {key.namespace}"
        return f"{lack}, only {others}" if others else lack
