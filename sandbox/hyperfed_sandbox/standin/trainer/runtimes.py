"""Finds the runtime that a TrainJob names, and provides the one that every member starts with."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import Key, header_of, key_of

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


def runtime_key(job: Json) -> tuple[str, Key]:
    ref = job["spec"]["runtimeRef"]
    kind = ref.get("kind") or RUNTIME_KINDS[0]
    return kind, ("" if kind == RUNTIME_KINDS[0] else key_of(job)[0], ref["name"])


def initial_runtimes(crds: list[Json], gang_scheduler: str, *, has_volcano: bool) -> list[Json]:
    if all(crd["spec"]["names"]["kind"] != RUNTIME_KINDS[0] for crd in crds):
        return []
    if gang_scheduler.startswith("scheduler-plugins"):
        return [_torch_runtime("scheduler-plugins-scheduler")]
    volcano = has_volcano and gang_scheduler == "volcano"
    return [_torch_runtime("volcano" if volcano else "default-scheduler")]


def _torch_runtime(scheduler_name: str) -> Json:
    """It has the name that Trainer's own has, which most TrainJobs refer to."""
    pod = {
        "schedulerName": scheduler_name,
        "containers": [{"name": "node", "image": "example.com/pytorch:2"}],
    }
    job = {"metadata": {"labels": {STEP: "trainer"}}, "spec": {"template": {"spec": pod}}}
    return header_of(RUNTIME_KINDS[0]) | {
        "metadata": {"name": "torch-distributed"},
        "spec": {
            "mlPolicy": {"numNodes": 1, "torch": {}},
            "template": {"spec": {"replicatedJobs": [{"name": "node", "template": job}]}},
        },
    }
