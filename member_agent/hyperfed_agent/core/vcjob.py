"""All that is particular to Volcano's Job."""

import re
from datetime import datetime, timedelta

from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Cause, Ends, Job, Ref, Task, cause
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.resources import EVENT, POD_GROUP

TYPE = Ref("batch.volcano.sh/v1alpha1", "Job")
JOB_LABEL = "volcano.sh/job-name"
TASK_LABEL = "volcano.sh/task-spec"

_ENDED = frozenset({"Completed", "Failed", "Terminated", "Aborted"})
_ENDING = _ENDED | {"Completing", "Terminating", "Aborting"}
# The scheduler says this of every gang that isn't running yet, healthy or not.
_BOILERPLATE = re.compile(r"\d+/\d+ tasks in gang unschedulable: pod group is [\w ]+(, \d+ \w+)*")
_EVENT_HORIZON = timedelta(minutes=10)


def read(cluster: str, obj: Json) -> Job:
    ref = ownership.ref_of(TYPE, obj)
    spec = obj.get("spec") or {}
    tasks = tuple(_task(index, task) for index, task in enumerate(spec.get("tasks") or ()))
    status = obj.get("status") or {}
    state = status.get("state") or {}
    phase = state.get("phase", "")
    counts = {
        task: (entry or {}).get("phase") or {}
        for task, entry in (status.get("taskStatusCount") or {}).items()
    }
    return Job(
        ref=ref,
        uid=obj["metadata"]["uid"],
        attempt=ownership.attempt_of(obj, ref, cluster),
        revision=ownership.revision_of(obj),
        needs=ownership.needs_of(obj, ref.namespace),
        deleted_at=obj["metadata"].get("deletionTimestamp") or "",
        phase=phase,
        since=state.get("lastTransitionTime") or "",
        waiting=phase in ("", "Pending"),
        ending=phase in _ENDING,
        ended=phase in _ENDED,
        tasks=tasks,
        replicas=sum(task.replicas for task in tasks),
        ends=tuple(
            Ends(task, pods.get("Succeeded", 0), pods.get("Failed", 0))
            for task, pods in counts.items()
        ),
        min_available=_size(spec.get("minAvailable") or sum(t.min_available for t in tasks)),
        fence=ownership.fence_of(obj),
        annotated=bool(ownership.annotations(obj)),
    )


def _task(index: int, task: Json) -> Task:
    replicas = _size(task.get("replicas"))
    name = task.get("name") or f"default{index}"
    return Task(name, replicas, _size(task.get("minAvailable", replicas)))


def _size(count: int | None) -> int:
    """Without Volcano's webhook, a member stores sizes that no report could carry."""
    return min(max(count or 0, 0), 2**31)


def explain(job: Job, short_of_pods: bool) -> Errand[list[Cause] | None]:
    """The most telling causes of the wait, equally good and newest first. None if unreadable."""
    if short_of_pods:
        failures = yield from _events(job.ref.namespace, f"involvedObject.uid={job.uid}")
        if failures is None:
            return None
        if failures := [found for found in failures if found.reason.startswith("Failed")]:
            return failures
    group = POD_GROUP.at(job.ref.namespace, f"{job.ref.name}-{job.uid}")
    reply = yield Request("get", group)
    if not reply.ok:
        return [] if reply.status == 404 else None
    conditions = [
        cause(condition.get("reason") or "Unschedulable", condition.get("message") or "")
        for condition in ((reply.body.get("status") or {}).get("conditions") or ())[-1:]
        if condition.get("type") == "Unschedulable" and condition.get("status") == "True"
    ]
    if telling := _telling(conditions):
        return telling
    events = yield from _events(group.namespace, f"involvedObject.name={group.name}")
    if events is None:
        return None
    return _telling([found for found in events if found.reason != "Scheduled"])


def _telling(causes: list[Cause]) -> list[Cause]:
    return [c for c in causes if c.message and not _BOILERPLATE.fullmatch(c.message)]


def _events(namespace: str, selector: str) -> Errand[list[Cause] | None]:
    reply = yield Request("list", EVENT.at(namespace), params={"fieldSelector": selector})
    if not reply.ok:
        return None
    events = sorted(reply.body.get("items") or (), key=_last_seen, reverse=True)
    return [
        cause(
            event.get("reason", ""),
            event.get("message", "").removeprefix("(combined from similar events): "),
        )
        for event in events
        if _last_seen(events[0]) - _last_seen(event) < _EVENT_HORIZON
    ]


def _last_seen(event: Json) -> datetime:
    stamp = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
    return datetime.fromisoformat(stamp)
