"""Reads and changes the status of Kueue's Workloads."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import condition, parse_time, status_of, timestamp
from hyperfed_sandbox.standin.plan import Write

QUEUE_NAME = "kueue.x-k8s.io/queue-name"
JOB_UID = "kueue.x-k8s.io/job-uid"


def holds(obj: Json, kind: str) -> bool:
    return condition(obj, kind).get("status") == "True"


def since(obj: Json, kind: str) -> float:
    return parse_time(condition(obj, kind)["lastTransitionTime"])


def admission_of(workload: Json) -> Json:
    """Empty unless it has quota now."""
    return {} if holds(workload, "Finished") else status_of(workload).get("admission") or {}


def with_condition(obj: Json, kind: str, true: bool, reason: str, message: str, now: float) -> Json:
    old = condition(obj, kind)
    moved = old["lastTransitionTime"] if old.get("status") == str(true) else timestamp(now)
    new = {"type": kind, "status": str(true), "reason": reason, "message": message}
    conditions = {each["type"]: each for each in status_of(obj).get("conditions") or ()}
    conditions[kind] = new | {"lastTransitionTime": moved}
    return with_status(obj, conditions=list(conditions.values()))


def with_status(obj: Json, **fields: object) -> Json:
    """None removes a field."""
    merged = status_of(obj) | fields
    return obj | {"status": {name: value for name, value in merged.items() if value is not None}}


def without_quota(workload: Json, reason: str, message: str, now: float) -> Json:
    workload = with_condition(workload, "QuotaReserved", False, reason, message, now)
    if holds(workload, "Admitted"):
        lack = "the Workload has no quota"
        workload = with_condition(workload, "Admitted", False, "NoReservation", lack, now)
    return with_status(workload, admission=None)


def evicted(workload: Json, reason: str, message: str, now: float) -> Json:
    return with_condition(workload, "Evicted", True, reason, message, now)


def saving(kind: str, old: Json, new: Json) -> list[Write]:
    return [Write("status", kind, new)] if status_of(new) != status_of(old) else []
