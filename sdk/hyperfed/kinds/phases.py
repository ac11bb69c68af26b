"""The state of an object of a built-in kind, in a VCJob's words."""

from collections.abc import Callable
from typing import NamedTuple

from hyperfed import registry
from hyperfed.jsontypes import Json

ENDS = {"Completed": "Completed", "Failed": "Failed", "Terminated": "Terminated"}
ENDINGS = ENDS | {"Completing": "Completed", "Terminating": "Terminated"}
"""The end that a phase leads to, for a job that is deleted on the way."""
SUSPENDED = ("Aborting", "Aborted", "Suspended")
"""A job can be resumed from these. Volcano has the first two, and other kinds the last."""


class State(NamedTuple):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""


def _by_condition(status: Json, **phases: str) -> State | None:
    """The phase of the first of these condition types that holds."""
    true = {c.get("type"): c for c in status.get("conditions") or () if c.get("status") == "True"}
    for name, phase in phases.items():
        if found := true.get(name):
            return State(phase, found.get("reason") or "", found.get("message") or "")
    return None


def _running_if(started: object) -> State:
    return State("Running" if started else "Pending")


def _vcjob(status: Json) -> State:
    state = status.get("state") or {}
    phase = state.get("phase") or status.get("phase") or "Pending"
    return State(phase, state.get("reason") or "", state.get("message") or "")


def _kubeflow(status: Json) -> State:
    ended = _by_condition(status, Failed="Failed", Succeeded="Completed", Suspended="Suspended")
    return ended or _by_condition(status, Restarting="Restarting", Running="Running") or State()


def _mpi_operator(status: Json) -> State:
    """It sets Failed for an evicted worker too, but goes on until it sets `completionTime`."""
    state = _kubeflow(status)
    if state.reason == "MPIJobEvicted" and not status.get("completionTime"):
        return _by_condition(status, Suspended="Suspended") or state._replace(phase="Restarting")
    return state


def _has_run(counts: Json) -> bool:
    # `active` counts pending pods too.
    return bool(counts.get("ready") or counts.get("succeeded"))


def _batch_job(status: Json) -> State:
    ended = _by_condition(status, Failed="Failed", Complete="Completed", Suspended="Suspended")
    return ended or _running_if(_has_run(status))


def _jobset(status: Json) -> State:
    ended = _by_condition(status, Failed="Failed", Completed="Completed", Suspended="Suspended")
    return ended or _running_if(any(map(_has_run, status.get("replicatedJobsStatus") or ())))


def _ray_cluster(status: Json) -> State:
    """No state is final: KubeRay goes on reconciling a cluster that it calls failed."""
    state = status.get("state")
    paused = _by_condition(
        status, RayClusterSuspending="Suspended", RayClusterSuspended="Suspended"
    )
    if paused or state == "suspended":
        return paused or State("Suspended")
    if state == "failed":
        return State("Restarting", "RayClusterFailed", status.get("reason") or "")
    return _by_condition(status, RayClusterProvisioned="Running") or _running_if(state == "ready")


_RAY_DEPLOYMENTS = {
    "Running": "Running",
    "Retrying": "Restarting",
    "Suspending": "Suspended",
    "Suspended": "Suspended",
    "Complete": "Completed",
    "Failed": "Failed",
    "ValidationFailed": "Failed",
}
_RAY_ENDS = {"FAILED": "Failed", "STOPPED": "Terminated"}


def _ray_job(status: Json) -> State:
    phase = _RAY_DEPLOYMENTS.get(status.get("jobDeploymentStatus") or "", "Pending")
    if phase == "Completed":
        phase = _RAY_ENDS.get(status.get("jobStatus") or "", phase)
    return State(phase, status.get("reason") or "", status.get("message") or "")


def _leader_worker_set(status: Json) -> State:
    return _by_condition(status, Available="Running") or _running_if(status.get("readyReplicas"))


def _pod_clique_set(status: Json) -> State:
    return _running_if(status.get("availableReplicas"))


_READERS: dict[registry.Kind, Callable[[Json], State]] = {
    registry.HYPERJOB: _vcjob,
    registry.VCJOB: _vcjob,
    **dict.fromkeys(registry.KUBEFLOW, _kubeflow),
    registry.BATCH_JOB: _batch_job,
    registry.JOBSET: _jobset,
    registry.RAYCLUSTER: _ray_cluster,
    registry.RAYJOB: _ray_job,
    registry.LEADER_WORKER_SET: _leader_worker_set,
    registry.POD_CLIQUE_SET: _pod_clique_set,
}


def state_of(obj: Json, kind: registry.Kind) -> State:
    mpi_operator = kind is registry.MPIJOB and obj["apiVersion"] != kind.api_version
    return (_mpi_operator if mpi_operator else _READERS[kind])(obj.get("status") or {})
