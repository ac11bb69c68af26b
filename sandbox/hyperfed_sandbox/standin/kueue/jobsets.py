"""Reads a JobSet's or a TrainJob's pods and progress, and patches a TrainJob, as Kueue does."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import status_of
from hyperfed_sandbox.standin.trainer.building import Builder

JOBSET, TRAINJOB = "JobSet", "TrainJob"
INJECTED = ("nodeSelector", "tolerations")
"""The fields of a pod that its flavors add to."""

_MANAGER = "kueue.x-k8s.io/manager"


def replicated_jobs(obj: Json, runtime: Json | None) -> list[Json]:
    """Those of a JobSet itself, or those that a TrainJob's `runtime` would give it."""
    jobset = Builder(obj, runtime).build()[-1][1] if runtime else obj
    jobs: list[Json] = jobset["spec"]["replicatedJobs"]
    return jobs


def pods_of(job: Json, replicas: int) -> int:
    spec = job["template"]["spec"]
    parallelism: int = spec.get("parallelism", 1)
    return replicas * min(parallelism, int(spec.get("completions", parallelism)))


def counted(obj: Json, state: str) -> dict[str, int]:
    """How many Jobs of each replicated job are in the state."""
    status = status_of(obj)
    counts = status.get("replicatedJobsStatus") or status.get("jobsStatus") or ()
    return {each["name"]: each.get(state, 0) for each in counts}


def set_patch(trainjob: Json, pod_sets: list[Json]) -> None:
    """Replace Kueue's own patch with one that has what was added to the pod sets, if any."""
    jobs = []
    for pod_set in pod_sets:
        pod = {key: value for key, value in pod_set["template"]["spec"].items() if key in INJECTED}
        jobs.append({"name": pod_set["name"], "template": {"spec": {"template": {"spec": pod}}}})
    template = {"spec": {"replicatedJobs": jobs} if jobs else {}}
    own = {"manager": _MANAGER, "trainingRuntimeSpec": {"template": template}}
    patches = trainjob["spec"].setdefault("runtimePatches", [])
    at = next((i for i, each in enumerate(patches) if each["manager"] == _MANAGER), len(patches))
    patches[at : at + 1] = [own]
