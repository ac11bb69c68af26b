"""Rules out clusters that can't take one of the hub's objects which travel with the child.

A cluster may lack the object's API, and its agent may be too old or may not be allowed to write it.
"""

from collections.abc import Iterator

from hyperfed import features
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.registry import OPTIONAL_DEPENDENCIES, SERVICE
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class OptionalDependencies(Filter[tuple[Ref, ...]]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.HUB_OBJECTS})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> tuple[Ref, ...] | None:
        refs = child.template.references
        return tuple([ref for ref in refs if ref.kind in OPTIONAL_DEPENDENCIES]) or None

    def check(self, key: tuple[Ref, ...], cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        return "; ".join(_obstacles(key, cluster, catalog))


class TakesServices(Filter[bool]):
    """Its key names no Service, so that jobs with one each still share their feasible set."""

    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> bool | None:
        return child.has_service or None

    def check(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        why = why_no_services(cluster)
        return f"can't take the job's Service: {why}" if why and cluster.ready else None


def why_no_services(cluster: ClusterInfo) -> str:
    return _why_not({"apiVersion": SERVICE.api_version, "kind": SERVICE.name}, cluster)


def _obstacles(refs: tuple[Ref, ...], cluster: ClusterInfo, catalog: Catalog) -> Iterator[str]:
    for ref in catalog.travelling(refs):
        if why := _why_not(catalog.dependencies[ref], cluster):
            yield f"can't take the {ref.kind} {ref.name}: {why}"


def _why_not(obj: Json, cluster: ClusterInfo) -> str:
    info, api_kind = cluster.info, f"{obj['apiVersion']}/{obj['kind']}"
    if features.OPTIONAL_DEPENDENCIES not in info.features:
        return "its agent is too old"
    if refusal := info.allowance.kind_refusal(obj["apiVersion"], obj["kind"]):
        return refusal
    # A cluster from a fleet file lists nothing, and is taken to serve every kind.
    if cluster.fixtures is not None and api_kind not in info.dependency_kinds:
        return f"it doesn't serve {api_kind}, or its agent lacks the rights"
    return info.allowance.privilege_refusal(obj)
