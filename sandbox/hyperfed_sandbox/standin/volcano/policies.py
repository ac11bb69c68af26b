"""Works out from the state of a VCJob's pods which of its life-cycle policies apply."""

from collections.abc import Iterator
from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import (
    created_at,
    deleting,
    ended,
    key_of,
    parse_duration,
    parse_time,
    phase_of,
    status_of,
)
from hyperfed_sandbox.standin.volcano.vcjob import PARTITION, Job, Task

_JOB_ACTIONS = ("AbortJob", "TerminateJob", "CompleteJob", "RestartJob")
_PART_ACTIONS = ("RestartTask", "RestartPod", "RestartPartition")


@dataclass(frozen=True, slots=True)
class Eviction:
    """A pod that is gone. It is the one event that leaves no trace in the cluster."""

    pod: Json
    at: float


@dataclass(frozen=True, slots=True)
class Trigger:
    action: str
    due: float = 0
    task: Task | None = None
    pod: Json | None = None

    def victims(self, pods: list[Json]) -> list[Json]:
        """The pods that a restart of part of the job deletes."""
        if self.task is None or self.pod is None:
            return []
        peers = self.task.among(pods)
        if self.action == "RestartPod":
            return [pod for pod in peers if key_of(pod) == key_of(self.pod)]
        if self.action == "RestartPartition":
            return [pod for pod in peers if _partition(pod) == _partition(self.pod)]
        return peers


@dataclass(frozen=True, slots=True)
class _Event:
    name: str
    since: float
    task: Task | None = None
    pod: Json | None = None
    exit_code: int | None = None
    recovered: bool = False


def triggers(
    job: Job, pods: list[Json], group: Json | None, evictions: list[Eviction]
) -> list[Trigger]:
    """Every action that the policies call for now or after their timeout, soonest first."""
    if not any(holder.get("policies") for holder in (job.spec, *(t.spec for t in job.tasks))):
        return []
    events = [event for task in job.tasks for event in _task_events(job, task, pods, evictions)]
    if group and phase_of(group) == "Unknown":
        since = max(c["lastTransitionTime"] for c in status_of(group)["conditions"])
        events.append(_Event("Unknown", parse_time(since)))
    found = filter(None, (_trigger(job, event) for event in events))
    return sorted(found, key=lambda trigger: trigger.due)


def _task_events(
    job: Job, task: Task, pods: list[Json], evictions: list[Eviction]
) -> Iterator[_Event]:
    pods = [pod for pod in task.among(pods) if not deleting(pod)]
    current = [pod for pod in pods if job.is_current(pod)]
    for pod in current:
        if phase_of(pod) == "Failed":
            yield _Event("PodFailed", _ended_at(pod), task, pod, _exit(pod).get("exitCode"))
        elif phase_of(pod) == "Pending":
            yield _Event("PodPending", created_at(pod), task, pod)
    started = {key_of(pod) for pod in current if phase_of(pod) != "Pending"}
    for eviction in evictions:
        if task.among([eviction.pod]) and job.is_current(eviction.pod):
            back = key_of(eviction.pod) in started
            yield _Event("PodEvicted", eviction.at, task, eviction.pod, recovered=back)
    if current and sum(phase_of(pod) == "Succeeded" for pod in pods) >= task.replicas > 0:
        last = max(current, key=_ended_at)
        yield _Event("TaskCompleted", _ended_at(last), task, last)
    live = [pod for pod in current if not ended(pod)]
    if 0 < (task.spec.get("maxRetry") or 3) <= sum(map(_restarts, live)):
        worst = max(live, key=_restarts)
        yield _Event("TaskFailed", _ended_at(worst), task, worst)


def _trigger(job: Job, event: _Event) -> Trigger | None:
    own = event.task.spec.get("policies") if event.task else None
    for policy in [*(own or ()), *(job.spec.get("policies") or ())]:
        timeout = parse_duration(policy.get("timeout") or "")
        names = {policy.get("event"), *(policy.get("events") or ())}
        by_name = names & {event.name, "*"} and (timeout or event.name != "PodPending")
        if by_name or (event.exit_code and policy.get("exitCode") == event.exit_code):
            action = policy.get("action")
            possible = action in _JOB_ACTIONS or (action in _PART_ACTIONS and event.pod)
            if not possible or (timeout and event.recovered):
                return None
            return Trigger(action, timeout and event.since + timeout, event.task, event.pod)
    return None


def _partition(pod: Json) -> object:
    return (pod["metadata"].get("labels") or {}).get(PARTITION)


def _restarts(pod: Json) -> int:
    return sum(c["restartCount"] for c in status_of(pod).get("containerStatuses") or ())


def _exit(pod: Json) -> Json:
    """How the first container last ended. Volcano looks at no other."""
    first = (status_of(pod).get("containerStatuses") or [{}])[0]
    states = (first.get(part, {}).get("terminated") for part in ("state", "lastState"))
    return next(filter(None, states), {})


def _ended_at(pod: Json) -> float:
    finished = _exit(pod).get("finishedAt")
    return parse_time(finished) if finished else created_at(pod)
