"""Builds the PropagationPolicy that volcano-global would make for each child of a HyperJob.

They let `get` show what applies. They are never stored, and placement ignores them.
"""

from collections.abc import Iterable, Iterator

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import digest_of
from hyperfed.kinds.workload import HYPERJOB_LABEL, Group, Workload
from hyperfed.registry import PROPAGATION_POLICY, VCJOB
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.text import timestamp


def policy_names(workload: Workload, placement: Placement | None) -> Iterator[str]:
    """Each has the name of its child."""
    for group in (group for group in workload.groups.values() if not group.plain):
        yield from map(group.object_name, _indexes(group, placement))


def policy_named(name: str, workload: Workload, placement: Placement | None) -> Json | None:
    stem, _, index = name.rpartition("-")
    group = workload.groups.get(stem.removeprefix(f"{workload.name}-"))
    if not group or group.plain or stem != group.prefix:
        return None
    if index not in map(str, _indexes(group, placement)):
        return None
    kind, spec = workload.kind, _spec(name, group.cluster_names)
    owner = {"apiVersion": kind.api_version, "kind": kind.name, "name": workload.name}
    return {
        "apiVersion": PROPAGATION_POLICY.api_version,
        "kind": PROPAGATION_POLICY.name,
        "metadata": {
            "name": name,
            "namespace": workload.namespace,
            "labels": {HYPERJOB_LABEL: workload.name, "volcano.sh/pp-spec-hash": digest_of(spec)},
            "creationTimestamp": timestamp(workload.created),
            "ownerReferences": [owner | {"uid": workload.uid, "controller": True}],
        },
        "spec": spec,
    }


def _indexes(group: Group, placement: Placement | None) -> Iterable[int]:
    split = placement.of_group(group.name) if placement and group.auto else ()
    return [child.index for child in split] or range(group.replicas)


def _spec(child: str, cluster_names: tuple[str, ...]) -> Json:
    placement: Json = {
        "replicaScheduling": {
            "replicaSchedulingType": "Divided",
            "replicaDivisionPreference": "Aggregated",
        },
        "spreadConstraints": [{"spreadByField": "cluster", "minGroups": 1, "maxGroups": 1}],
    }
    if cluster_names:
        placement["clusterAffinity"] = {"clusterNames": list(cluster_names)}
    selector = {"apiVersion": VCJOB.api_version, "kind": VCJOB.name, "name": child}
    return {"resourceSelectors": [selector], "propagateDeps": True, "placement": placement}
