"""Builds the Events that the control cluster shows for an object. It does no I/O.

An Event's name comes from its content, so one that is sent again is refused as a duplicate.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import digest_of
from hyperfed.shortening import shortened
from hyperfed_hub.model.text import timestamp
from hyperfed_services.bridge.statuses import ENDS, Verdict, waiting_message

_KEPT_SECONDS = 3600
"""How long an API server keeps Events, unless it is told otherwise."""
_LONGEST_MESSAGE = 1024
_SOON_PLACED = "about to be placed"


class _Occurrence(NamedTuple):
    reason: str
    message: str
    warning: bool
    time: str
    identity: object
    """What distinguishes it from other events with this reason."""


def events_for(obj: Json, held: Json, verdict: Verdict, now: float) -> list[Json]:
    """`held` is the hub's status. What an API server would have dropped by now is left out."""
    oldest = timestamp(now - _KEPT_SECONDS)
    occurrences = [*_ongoing(held, verdict, now), *_history(held)]
    return [_event(obj, item) for item in occurrences if item.time > oldest]


def failure_event(obj: Json, error: Exception, now: float) -> Json:
    """It has only the error's type, since its text might quote a Secret."""
    text = (
        f"the hub failed on this object with {type(error).__name__}, so its status may be missing "
        "or out of date. The hub tries again each minute, and its log has the cause"
    )
    return _event(obj, _Occurrence("HubFailed", text, True, timestamp(now), (text, _period(now))))


def _period(now: float) -> float:
    return now // (_KEPT_SECONDS / 2)


def _ongoing(held: Json, verdict: Verdict, now: float) -> Iterator[_Occurrence]:
    """Yields events for lasting conditions. They are repeated before the last Event expires."""
    time, period = timestamp(now), _period(now)
    if verdict.refusal:
        yield _Occurrence("Refused", verdict.refusal, True, time, (verdict.refusal, period))
    for warning in verdict.warnings:
        yield _Occurrence("Doubtful", warning, True, time, warning)
    if (why := waiting_message(held)) and _SOON_PLACED not in why:
        waiting = held["waiting"]
        # Free GPUs come and go all the time. The status has the present numbers.
        gist = re.sub(r"\d+", "", waiting["message"])
        yield _Occurrence("Waiting", why, bool(waiting.get("never")), time, (gist, period))


def _history(held: Json) -> Iterator[_Occurrence]:
    for event in held.get("events", ()):
        warning = event["type"] == "Warning"
        yield _Occurrence(event["reason"], event["message"], warning, event["time"], event)
    for step in held.get("steps", ()):
        name, phase = step["name"], step["phase"]
        if time := step.get("startTime"):
            yield _Occurrence(
                "StepStarted", f"{name} runs as {step['job']}", False, time, (name, time)
            )
        if time := step.get("endTime"):
            text = ": ".join(filter(None, (name, step.get("message"))))
            yield _Occurrence(f"Step{phase}", text, phase == "Failed", time, (name, time))
    if "steps" in held and held["phase"] in ENDS:
        time = held["completionTime"]
        yield _Occurrence(held["phase"], held["message"], held["phase"] == "Failed", time, time)


def _event(obj: Json, occurrence: _Occurrence) -> Json:
    metadata = obj["metadata"]
    about = {key: metadata[key] for key in ("name", "namespace", "uid") if key in metadata}
    digest = digest_of([metadata["uid"], occurrence.reason, occurrence.identity])[:16]
    return {
        "metadata": {
            "name": f"{metadata['name'][:200].rstrip('.-')}.{digest}",
            "namespace": metadata.get("namespace", "default"),
        },
        "involvedObject": about | {"apiVersion": obj["apiVersion"], "kind": obj["kind"]},
        "type": "Warning" if occurrence.warning else "Normal",
        "reason": occurrence.reason,
        "message": shortened(occurrence.message, _LONGEST_MESSAGE),
        "source": {"component": "hyperfed"},
        "firstTimestamp": occurrence.time,
        "lastTimestamp": occurrence.time,
        "count": 1,
    }
