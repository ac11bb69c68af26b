"""Does the work of Kueue's own controllers: evicts and requeues Workloads, and reports queues."""

from hyperfed.jsontypes import Json
from hyperfed.quantity import format_quantity
from hyperfed_sandbox.standin.kueue.quota import build_tree
from hyperfed_sandbox.standin.kueue.scheduler import Objects, stop_policy
from hyperfed_sandbox.standin.kueue.workloads import (
    admission_of,
    evicted,
    holds,
    saving,
    since,
    with_condition,
    with_status,
)
from hyperfed_sandbox.standin.objects import condition, parse_time, status_of, timestamp
from hyperfed_sandbox.standin.plan import Plan, Write

_TIMED_OUT = "PodsReadyTimeout"
_OVERRAN = "MaximumExecutionTimeExceeded"
_FIRST_BACKOFF_SECONDS = 60
_LONGEST_BACKOFF_SECONDS = 3600


def reconcile_workloads(objects: Objects, pods_ready_seconds: float, now: float) -> Plan:
    plan, writes = Plan(), list[Write]()

    def due(when: float) -> bool:
        plan.wake_at = min(plan.wake_at, when) if when > now else plan.wake_at
        return when <= now

    for old in (each for each in objects.workloads if not holds(each, "Finished")):
        new, spec, target = old, old["spec"], holds(old, "DeactivationTarget")
        limit = spec.get("maximumExecutionTimeSeconds")
        if not spec.get("active", True):
            new = _deactivated(old, now)
        elif target:
            writes.append(Write("update", "Workload", old | {"spec": spec | {"active": False}}))
        elif not holds(old, "Admitted"):
            backoff = (status_of(old).get("requeueState") or {}).get("requeueAt")
            held_back = condition(old, "Requeued").get("status") == "False"
            if (
                held_back
                and not _stopped(objects, old)
                and due(parse_time(backoff or timestamp(0)))
            ):
                new = with_condition(old, "Requeued", True, "Requeued", "it may queue again", now)
        elif holds(old, "Evicted"):
            continue
        elif kind := _stopped(objects, old, "HoldAndDrain"):
            new = evicted(old, f"{kind}Stopped", f"The {kind} is stopped", now)
        elif limit and due(since(old, "Admitted") + limit):
            why = f"exceeding its {limit} s of execution"
            new = with_condition(old, "DeactivationTarget", True, _OVERRAN, why, now)
        elif not holds(old, "PodsReady") and due(since(old, "Admitted") + pods_ready_seconds):
            new = _timed_out(old, now)
        writes += saving("Workload", old, new)
    return plan.then(*writes)


def _stopped(objects: Objects, workload: Json, only: str = "") -> str:
    """The kind of the Workload's queue that is stopped, if one is."""
    local = objects.local_queue(workload)
    cluster = local and objects.cluster_queues.get(local["spec"]["clusterQueue"])
    for kind, queue in (("LocalQueue", local), ("ClusterQueue", cluster)):
        if queue and (policy := stop_policy(queue)) and only in ("", policy):
            return kind
    return ""


def _deactivated(workload: Json, now: float) -> Json:
    if holds(workload, "Evicted") and "Deactivated" in condition(workload, "Evicted")["reason"]:
        return workload
    reason, message = "Deactivated", "The workload is deactivated"
    if target := condition(workload, "DeactivationTarget"):
        reason, message = f"{reason}DueTo{target['reason']}", f"{message}: {target['message']}"
    kept = [each for each in status_of(workload).get("conditions") or () if each is not target]
    return evicted(with_status(workload, conditions=kept), reason, message, now)


def _timed_out(workload: Json, now: float) -> Json:
    count = (status_of(workload).get("requeueState") or {}).get("count", 0)
    pause = min(_FIRST_BACKOFF_SECONDS * 2**count, _LONGEST_BACKOFF_SECONDS)
    state = {"count": count + 1, "requeueAt": timestamp(now + pause)}
    message = "its pods didn't get ready in time"
    return evicted(with_status(workload, requeueState=state), _TIMED_OUT, message, now)


def report_queues(objects: Objects, now: float) -> Plan:
    nodes, writes = build_tree(objects.cluster_queues, objects.cohorts, objects.workloads), []
    for name, queue in objects.cluster_queues.items():
        reason, message = "Ready", "it can admit workloads"
        if stop_policy(queue):
            reason, message = "Stopped", "it is stopped"
        elif missing := objects.missing_flavors(queue):
            reason, message = "FlavorNotFound", f"it names missing flavors: {', '.join(missing)}"
        flavors: dict[str, list[Json]] = {}
        for flavor, resource in nodes[name].limits:
            total = format_quantity(nodes[name].usage[flavor, resource], resource)
            flavors.setdefault(flavor, []).append({"name": resource, "total": total})
        usage = [{"name": flavor, "resources": used} for flavor, used in flavors.items()]
        admitted = sum(admission_of(w).get("clusterQueue") == name for w in objects.workloads)
        new = with_condition(queue, "Active", reason == "Ready", reason, message, now)
        new = with_status(new, flavorsReservation=usage, admittedWorkloads=admitted)
        writes += saving("ClusterQueue", queue, new)
    return Plan().then(*writes)
