"""Implements `ChildJob` for the kinds whose controller rolls out an edited pod template."""

from collections.abc import Iterator, Mapping, Sequence

from hyperfed.jsontypes import Json
from hyperfed.kinds.generic import GenericJob
from hyperfed.kinds.parts import value_at

_SETTINGS = (
    *("strategy", "updateStrategy", "minReadySeconds", "progressDeadlineSeconds", "paused"),
    *("revisionHistoryLimit", "persistentVolumeClaimRetentionPolicy"),
)
_PLACING = (
    *("affinity", "nodeName", "nodeSelector", "tolerations", "topologySpreadConstraints"),
    *("hostNetwork", "overhead", "priorityClassName", "resourceClaims", "resources"),
    *("runtimeClassName", "schedulerName", "schedulingGates"),
)
_PLACING_DOMAINS = ("volcano.sh/", "kueue.x-k8s.io/", "nvidia.com/")


def _placing_part(template: Json) -> Json:
    """Return what decided the pods' cluster and their cost. A rollout can't change that."""
    pod = template["spec"]
    spec = {field: pod[field] for field in _PLACING if field in pod}
    for field in ("initContainers", "containers"):
        spec[field] = [_placing_container(each, pod) for each in pod.get(field, ())]
        while spec[field] and not spec[field][-1]:
            spec[field].pop()
    spec["volumes"] = [v for v in pod.get("volumes", ()) if "persistentVolumeClaim" in v]
    metadata = {
        field: {
            key: value
            for key, value in (value_at(template, ("metadata", field)) or {}).items()
            if any(domain in key for domain in _PLACING_DOMAINS)
        }
        for field in ("labels", "annotations")
    }
    return {"metadata": metadata, "spec": spec}


def _placing_container(container: Json, pod: Json) -> Json:
    ports = [p for p in container.get("ports", ()) if p.get("hostPort") or pod.get("hostNetwork")]
    fields = {field: container.get(field) for field in ("resources", "restartPolicy")}
    return {field: value for field, value in (fields | {"ports": ports}).items() if value}


class RollingJob(GenericJob):
    @property
    def editable(self) -> str:
        return "replicas, the strategy and what doesn't affect the pods' nodes, resources or claims"

    def fixed_part(self) -> Json:
        fixed = super().fixed_part()
        spec = {field: value for field, value in fixed["spec"].items() if field not in _SETTINGS}
        return fixed | {"spec": spec | {"template": _placing_part(spec["template"])}}

    def updated(self, wanted: Json) -> Json:
        result = super().updated(wanted)
        spec = {field: value for field, value in result["spec"].items() if field not in _SETTINGS}
        spec |= {field: value for field, value in wanted["spec"].items() if field in _SETTINGS}
        # An override that has changed since the start may ask for other nodes or resources.
        if _placing_part(template := wanted["spec"]["template"]) == _placing_part(spec["template"]):
            spec["template"] = template
        return result | {"spec": spec}

    def mutable_values(self) -> Iterator[tuple[str, object]]:
        yield from super().mutable_values()
        yield from ((f"/spec/{f}", self.spec[f]) for f in _SETTINGS if f in self.spec)

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        """It names no reserved nodes, or each change of size would replace all pods."""
        return super().launched(name, owner, (), variables)
