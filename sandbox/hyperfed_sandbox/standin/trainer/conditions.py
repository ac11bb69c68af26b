"""Reads and sets the conditions of a TrainJob, a JobSet or a batch Job."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import condition, status_of, timestamp
from hyperfed_sandbox.standin.plan import Write


def holds(obj: Json, *kinds: str) -> bool:
    return any(condition(obj, kind).get("status") == "True" for kind in kinds)


def with_condition(
    obj: Json, kind: str, reason: str, message: str, now: float, *, true: bool = True
) -> Json:
    """A condition that never held is left out, and one that is unchanged keeps its time."""
    if holds(obj, kind) == true:
        return obj
    new = {"type": kind, "status": str(true), "reason": reason, "message": message}
    others = [each for each in status_of(obj).get("conditions", ()) if each["type"] != kind]
    return with_status(obj, conditions=[*others, new | {"lastTransitionTime": timestamp(now)}])


def with_status(obj: Json, **fields: object) -> Json:
    return obj | {"status": status_of(obj) | fields}


def saving(kind: str, old: Json, new: Json) -> list[Write]:
    return [Write("status", kind, new)] if status_of(new) != status_of(old) else []
