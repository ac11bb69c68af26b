"""Reconciles a TrainJob as Trainer's controller does: its JobSet, its status and its deadline."""

from collections.abc import Callable

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import (
    condition,
    controller_of,
    created_at,
    deleting,
    key_of,
    parse_time,
    status_of,
)
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.trainer.building import Builder
from hyperfed_sandbox.standin.trainer.conditions import holds, saving, with_condition, with_status

_CONTROLLER = "trainer.kubeflow.org/trainjob-controller"

Find = Callable[[str, str], Json | None]
"""Returns the object of a kind and a name, in the namespace at hand."""


def reconcile_trainjob(job: Json, runtime: Json | None, find: Find, now: float) -> Plan:
    plan, spec, jobset = Plan(), job["spec"], find("JobSet", key_of(job)[1])
    if deleting(job) or spec.get("managedBy", _CONTROLLER) != _CONTROLLER:
        return plan
    if holds(job, "Complete", "Failed"):
        return plan
    if jobset and controller_of(jobset).get("uid") != job["metadata"]["uid"]:
        return plan  # It is an earlier job's, and its deletion brings us back.
    new = _with_status(job, jobset, now)
    if (deadline := _deadline(new)) is not None and deadline <= now:
        text = "the TrainJob ran past its activeDeadlineSeconds"
        new = with_condition(new, "Failed", "DeadlineExceeded", text, now)
        plan.then(*saving("TrainJob", job, new))
        return plan.then(*([Write("delete", "JobSet", jobset)] if jobset else []))
    plan.wake_at = plan.wake_at if deadline is None else deadline
    plan.then(*saving("TrainJob", job, new))
    if jobset and not (spec.get("suspend") or jobset["spec"].get("suspend")):
        return plan
    if runtime is None:
        text = "the runtime that the TrainJob names isn't there"
        plan.notices.append(Notice("TrainJob", job, "TrainJobResourcesCreationFailed", text, True))
        return plan
    *others, (_, wanted) = Builder(job, runtime).build()
    plan.then(*(Write("create", k, obj) for k, obj in others if not find(k, key_of(obj)[1])))
    if jobset is None:
        return plan.then(Write("create", "JobSet", wanted))
    if bool(jobset["spec"].get("suspend")) != wanted["spec"]["suspend"]:
        plan.then(Write("update", "JobSet", jobset | {"spec": wanted["spec"]}))
    return plan


def _with_status(job: Json, jobset: Json | None, now: float) -> Json:
    if job["spec"].get("suspend"):
        job = with_condition(job, "Suspended", "Suspended", "the TrainJob is suspended", now)
    else:
        job = with_condition(job, "Suspended", "Resumed", "it is resumed", now, true=False)
    if jobset is None:
        return job
    for theirs, ours in (("Completed", "Complete"), ("Failed", "Failed")):
        if holds(jobset, theirs):
            end = condition(jobset, theirs)
            job = with_condition(job, ours, end["reason"], end["message"], now)
    counts = status_of(jobset).get("replicatedJobsStatus")
    return with_status(job, jobsStatus=counts) if counts else job


def _deadline(job: Json) -> float | None:
    seconds: int | None = job["spec"].get("activeDeadlineSeconds")
    if not seconds or holds(job, "Suspended", "Complete", "Failed"):
        return None
    resumed = condition(job, "Suspended").get("lastTransitionTime")
    return (parse_time(resumed) if resumed else created_at(job)) + seconds
