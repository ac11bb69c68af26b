"""The PropagationPolicy that volcano-global would make for each child of a HyperJob.

These only show what applies. They are never stored, and placement doesn't read them.
"""

from collections.abc import Iterator

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import digest_of
from hyperfed.kinds.workload import HYPERJOB_LABEL, Workload
from hyperfed.registry import PROPAGATION_POLICY, VCJOB
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.text import timestamp


def derived_policies(workload: Workload, placement: Placement | None) -> Iterator[Json]:
    kind = workload.kind
    owner = {"apiVersion": kind.api_version, "kind": kind.name, "name": workload.name}
    for group in (group for group in workload.groups.values() if not group.plain):
        split = [child.index for child in placement.of_group(group.name)] if placement else []
        for index in split if group.auto and split else range(group.replicas):
            name = group.object_name(index)
            spec = _spec(name, group.cluster_names)
            labels = {HYPERJOB_LABEL: workload.name, "volcano.sh/pp-spec-hash": digest_of(spec)}
            yield {
                "apiVersion": PROPAGATION_POLICY.api_version,
                "kind": PROPAGATION_POLICY.name,
                "metadata": {
                    "name": name,
                    "namespace": workload.namespace,
                    "labels": labels,
                    "creationTimestamp": timestamp(workload.created),
                    "ownerReferences": [owner | {"uid": workload.uid, "controller": True}],
                },
                "spec": spec,
            }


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
