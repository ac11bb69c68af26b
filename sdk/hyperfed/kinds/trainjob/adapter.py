"""Reads Kubeflow's TrainJob."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.batch.adapter import has_run
from hyperfed.kinds.child import ChildJob
from hyperfed.kinds.components import root
from hyperfed.kinds.parts import Component, Part, pod_template, value_at
from hyperfed.kinds.phases import State, by_condition, running_if, status_of
from hyperfed.kinds.trainjob.child import TrainJobChild
from hyperfed.kinds.trainjob.resolving import JOBSET_AT, RESOLVED
from hyperfed.kinds.trainjob.runtimes import runtime_ref
from hyperfed.registry import JOBSET

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema


def _marked_parts(sizes: str) -> list[Part]:
    """Return the parts of a member's copy, of which only the names and sizes are known."""
    counts = {name: int(pods) for name, pods in (each.split("=") for each in sizes.split(","))}
    template = pod_template(None, None)
    return [Part(name, n, n, template, None, None, n, False) for name, n in counts.items()]


def _has_resources(part: Part) -> bool:
    return any("resources" in container for container in part.template["spec"]["containers"])


class TrainJobAdapter(KindAdapter):
    operator = "Kubeflow Trainer"
    success_condition = "Complete"
    run_policy_at = ("spec",)
    runs_with_pods = True

    def schema(self) -> "Schema":
        from hyperfed.kinds.trainjob.validation import SCHEMA

        return SCHEMA

    def components(self, obj: Json) -> Component:
        if RESOLVED in obj:
            parts = list(TrainJobChild(obj).parts)
        elif sizes := value_at(obj, ("metadata", "annotations", marks.POD_SETS)):
            parts = _marked_parts(sizes)
        else:
            parts = [p._replace(readable=_has_resources(p)) for p in TrainJobChild(obj).parts]
        return root(obj, (Component(part.name, "Job", part) for part in parts))

    def caveat(self, obj: Json) -> str:
        if RESOLVED in obj:
            return ""
        ref = runtime_ref(obj)
        return f"without the {ref.kind} {ref.name}, which may add pods and resources"

    def state(self, obj: Json) -> State:
        status = status_of(obj)
        ended = by_condition(status, Failed="Failed", Complete="Completed", Suspended="Suspended")
        return ended or running_if(any(map(has_run, status.get("jobsStatus") or ())))

    def child(self, manifest: Json) -> ChildJob:
        return TrainJobChild(manifest)

    def retained_claims(self, obj: Json, job: str) -> Iterable[str]:
        jobset = value_at(obj, JOBSET_AT)
        return JOBSET.adapter.retained_claims(jobset, job) if jobset else ()

    def pod_labels(self, name: str, part: Part) -> dict[str, str]:
        return JOBSET.adapter.pod_labels(name, part)
