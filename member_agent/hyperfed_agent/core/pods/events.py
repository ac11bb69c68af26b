"""Reads Events and PodGroup conditions to find out why a job waits in the member."""

import re
from datetime import datetime, timedelta

from hyperfed.admission import is_refusal
from hyperfed.jsontypes import Json
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Cause, Job, cause
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import EVENT, POD_GROUP

# The scheduler says this of every gang that isn't running yet, healthy or not.
_BOILERPLATE = re.compile(r"\d+/\d+ tasks in gang unschedulable: pod group is [\w ]+(, \d+ \w+)*")
_EVENT_HORIZON = timedelta(minutes=10)


def explain(job: Job, short_of_pods: bool) -> Action[list[Cause] | None]:
    """The most informative causes of the wait, newest first. None if they can't be read."""
    if short_of_pods:
        failures = yield from _events(job.ref.namespace, f"involvedObject.uid={job.uid}")
        if failures is None:
            return None
        if failures := [found for found in failures if "Failed" in found.reason]:
            return failures
    group = next((ref for ref in job.owned_objects if ref.type == POD_GROUP), None)
    if job.ref.type == vcjob.TYPE:
        group = POD_GROUP.at(job.ref.namespace, f"{job.ref.name}-{job.uid}")
    if group is None:
        return []  # Other schedulers write their reasons on the pods.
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


def refusal_below(job: Job) -> Action[str]:
    """The message of an Event about refused pods, on the job or on an object named after it."""
    found = yield from _events(job.ref.namespace, "type=Warning", named=job.ref.name)
    return next((each.message for each in found or () if is_refusal(each.message)), "")


def _telling(causes: list[Cause]) -> list[Cause]:
    return [c for c in causes if c.message and not _BOILERPLATE.fullmatch(c.message)]


def _events(namespace: str, selector: str, named: str = "") -> Action[list[Cause] | None]:
    reply = yield Request("list", EVENT.at(namespace), params={"fieldSelector": selector})
    if not reply.ok:
        return None
    events = sorted(reply.body.get("items") or (), key=_last_seen, reverse=True)
    if named:
        events = [
            e for e in events if f"{e['involvedObject'].get('name')}-".startswith(f"{named}-")
        ]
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
