"""Computes a VCJob's status: its pod counts, and the phase that follows from them."""

from collections import Counter

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import (
    TASK,
    annotations,
    created_at,
    deleting,
    ended,
    phase_of,
    timestamp,
)
from hyperfed_sandbox.standin.volcano.vcjob import Job

FINAL = ("Completed", "Failed", "Terminated")


def count_pods(pods: list[Json]) -> Json:
    counts: Counter[str] = Counter()
    by_task: dict[str, Counter[str]] = {}
    for pod in pods:
        if deleting(pod):
            counts["terminating"] += 1
        else:
            counts[phase_of(pod).lower()] += 1
            by_task.setdefault(annotations(pod).get(TASK, ""), Counter())[phase_of(pod)] += 1
    tasks = {name: {"phase": dict(phases)} for name, phases in by_task.items()}
    return {**counts, "taskStatusCount": tasks}


def count_killed(pods: list[Json]) -> Json:
    """Volcano doesn't count the ended pods that it keeps, so a finished job shows no counts."""
    return {"terminating": sum(deleting(pod) or not ended(pod) for pod in pods)}


def next_phase(job: Job, counts: Json) -> str:
    """At most one step from Pending, Running or Restarting, so that a watcher sees each phase."""
    count = Counter(counts)
    if job.phase == "Restarting":
        enough_left = job.replicas - count["terminating"] >= job.min_available
        return "Pending" if enough_left else "Restarting"
    if job.phase == "Pending":
        started = count["running"] + count["succeeded"] + count["failed"]
        return "Running" if started >= job.min_available else "Pending"
    if not job.replicas:
        return "Running"
    min_success = job.spec.get("minSuccess")
    if min_success and count["succeeded"] >= min_success:
        return "Completed"
    if count["succeeded"] + count["failed"] == job.replicas:
        enough = not min_success and count["succeeded"] >= job.min_available
        return "Completed" if enough and _tasks_succeeded(job, counts) else "Failed"
    return "Pending" if count["pending"] > job.replicas - job.min_available else "Running"


def _tasks_succeeded(job: Job, counts: Json) -> bool:
    if job.min_available < sum(task.min_available for task in job.tasks):
        return True
    return all(
        counts["taskStatusCount"].get(task.name, {}).get("phase", {}).get("Succeeded", 0)
        >= task.min_available
        for task in job.tasks
    )


def new_status(job: Job, phase: str, fields: Json, now: float) -> Json:
    """The status with `phase` and `fields`. It is the old one itself if they change nothing."""
    kept = ("retryCount", "version", "controlledResources", "state", "conditions")
    status: Json = {name: job.status.get(name) for name in kept}
    status |= {"minAvailable": job.min_available, **fields}
    status = {name: value for name, value in status.items() if value}
    before = {name: value for name, value in job.status.items() if name != "runningDuration"}
    if phase == job.phase and status == before:
        return job.status
    if phase not in ("Pending", "Running"):
        status["runningDuration"] = f"{max(now - created_at(job.obj), 0):.0f}s"
    # Volcano moves the time on with every change of the counts, until the job has ended.
    if phase != job.phase or phase not in FINAL:
        others = [c for c in status.get("conditions", ()) if c["status"] != phase]
        status["state"] = {"phase": phase, "lastTransitionTime": timestamp(now)}
        status["conditions"] = [*others, {"status": phase, "lastTransitionTime": timestamp(now)}]
    return status
