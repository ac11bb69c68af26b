"""Handles an attempt after its creation: looks for its job, patches it and removes it."""

from collections.abc import Iterable

import orjson

from hyperfed import marks
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.attempts import owned_objects, volumes
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.kinds.kinds import read_job, runnable
from hyperfed_agent.core.model import Job, Order, cause
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import CLAIM, POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, AttemptIndex
from hyperfed_agent.core.state.pod_index import describe_pod
from hyperfed_agent.core.workqueue import Retry


def confirm(index: AttemptIndex, child: Child) -> Action[None]:
    """Ask the API server about an object that the cache lacks."""
    ref = child.record.ref
    reply = yield Request("get", ref)
    if child.job or not child.lives:
        return
    if not _settle(index, child, reply):
        child.retry.later(index.workqueue.now)


def patch(index: AttemptIndex, child: Child, job: Job, order: Order) -> Action[None]:
    guard = {"op": "test", "path": "/metadata/uid", "value": job.uid}
    try:
        operations = (guard, *orjson.loads(order.patch))
    except (orjson.JSONDecodeError, TypeError):
        reply = Reply(400, message="the hub's patch isn't a JSON list")
    else:
        if denial := index.denial(job.ref) or _rollout_refusal(index, operations):
            reply = Reply(403, message=denial)
        else:
            reply = yield Request("patch", job.ref, operations=operations)
    if reply.ok:
        shown = child.job and child.job.revision >= order.revision
        child.patched, child.error = 0 if shown else order.revision, None
    elif child.order == order:
        message = f"revision {order.revision} wasn't applied: {reply.message}"
        child.error = cause("PatchRefused", message)
        child.retry.later(index.workqueue.now, 1, 60)


def _rollout_refusal(index: AttemptIndex, operations: Iterable[object]) -> str:
    """Why the pod template that a patch sets isn't allowed, if it sets one."""
    for each in operations:
        if isinstance(each, dict) and each.get("path") == "/spec/template":
            return index.allowance.privilege_refusal({"spec": {"template": each.get("value")}})
    return ""


def remove(index: AttemptIndex, child: Child) -> Action[None]:
    """Take one step towards GONE."""
    ref = child.record.ref
    if ref.type == CLAIM:
        if failure := (yield from volumes.remove(index, child)):
            _fail(index, child, failure)
        else:
            yield from _mark_gone(index, child)
    elif not runnable(ref.type) and child.record.created:
        _fail(index, child, Reply(501, message="this agent doesn't know that kind"))
    elif not runnable(ref.type):
        yield from _mark_gone(index, child)
    elif not child.record.uid:
        yield from _confirm_no_object(index, child)
    elif child.lives:
        reply = yield from look_for_end(index, child)
        if reply and not (reply.ok or reply.missing):
            # Deleting it unread could erase a success, and the child would run again.
            _fail(index, child, reply)
            return
        if reply and child.record.ended:
            # Freezes the phase, which a watch that lags would otherwise take back.
            index.save(child, child.record._replace(deleted=True))
        if child.lives and child.intent == pb.INTENT_REMOVE:
            yield from delete(index, child)
    else:
        yield from _confirm_no_pods(index, child)


def _confirm_no_object(index: AttemptIndex, child: Child) -> Action[None]:
    reply = yield Request("get", child.record.ref)
    if child.job:
        return
    # If the kind isn't served or allowed, the job is surely absent only if we never sent it.
    never_sent = not child.record.created and child.unsure_until is None
    unavailable = reply.status == 404 or (reply.status == 403 and index.watch_state(child).refuses)
    if not _settle(index, child, reply) and not (unavailable and never_sent):
        _fail(index, child, reply)
    elif child.record.uid:
        child.retry = Retry()
    elif unattributed_pods := index.unattributed_pods(child):
        # Another agent may have created and deleted it, and never told the hub its UID.
        child.error = cause("PodsRemain", f"waiting for {unattributed_pods.describe()} to go")
        child.retry.later(index.workqueue.now, limit=WATCH_LAG_SECONDS)
    else:
        yield from _mark_gone(index, child)


def look_for_end(index: AttemptIndex, child: Child) -> Action[Reply | None]:
    """Record an end that the watch hasn't shown, before a deletion. None if that needs no read."""
    if child.record.ended or child.record.deleted:
        return None
    reply = yield Request("get", child.record.ref)
    if reply.ok and not child.record.ended:
        job = read_job(index.cluster, child.record.ref.type, reply.body)
        if job.uid == child.record.uid:
            index.note_progress(child, job)
        if job.uid == child.record.uid and job.ending:
            index.note_phase(child, job, child.record)
    return reply


def reread(index: AttemptIndex, child: Child) -> Action[None]:
    """Read a job again whose status was unreadable. If that was its last, no event will follow."""
    yield from look_for_end(index, child)
    child.retry.later(index.workqueue.now, 1, 60)


def delete(index: AttemptIndex, child: Child) -> Action[None]:
    # In the foreground, because objects between the job and its pods could make new pods after we
    # had seen the last one go. And if a VCJob goes before its pods, Volcano's controller retries
    # dropping the name from its cache, and a late retry makes it ignore the next job of that name.
    reply = yield Request(
        "delete", child.record.ref, uid=child.record.uid, propagation="Foreground"
    )
    if reply.status == 409:  # Either another object has the name, or a write raced ours.
        reply = yield Request("get", child.record.ref)
        if not _settle(index, child, reply):
            _fail(index, child, reply)
        elif child.lives:
            child.retry.later(index.workqueue.now)
    elif reply.missing:
        index.lost(child)
    elif not reply.ok:
        _fail(index, child, reply)
    elif child.lives:
        child.error = None
        child.retry.later(index.workqueue.now, WATCH_LAG_SECONDS)


def _confirm_no_pods(index: AttemptIndex, child: Child) -> Action[None]:
    ref, uid = child.record.ref, child.record.uid
    label = f"{marks.POD_OWNER}={child.label}" if child.label else f"{vcjob.JOB_LABEL}={ref.name}"
    selector = {"labelSelector": label}
    reply = yield Request("list", POD.at(ref.namespace), params=selector)
    if not reply.ok:
        _fail(index, child, reply)
        return
    for pod in reply.body.get("items") or ():
        owners = pod["metadata"].get("ownerReferences") or ()
        if child.label or any(owner["uid"] == uid for owner in owners):
            which = describe_pod(pod["metadata"]["name"], pod["spec"].get("nodeName", ""))
            child.error = cause("PodsRemain", f"waiting for {which} to go")
            child.retry.later(index.workqueue.now)
            return
    if not index.pods_of(child).pods:
        yield from _mark_gone(index, child)


def _settle(index: AttemptIndex, child: Child, reply: Reply) -> bool:
    """Record what a read of the attempt's name showed. False if it showed nothing."""
    if reply.ok:
        job = read_job(index.cluster, child.record.ref.type, reply.body)
        if index.owner_of(job) is child:
            index.found(child, job)
            return True
    if reply.ok or reply.missing:
        index.lost(child)
    return reply.ok or reply.missing


def _mark_gone(index: AttemptIndex, child: Child) -> Action[None]:
    if child.record.companions:
        if failure := (yield from owned_objects.remove(index, child)):
            _fail(index, child, failure)
        return  # Anything may have changed meanwhile, so the next reconcile decides.
    child.job, child.present, child.error = None, False, None
    index.save(child, child.record._replace(gone=True))


def _fail(index: AttemptIndex, child: Child, reply: Reply) -> None:
    ref = child.record.ref
    child.error = cause("RemovalFailed", f"can't remove {ref}: {reply.verdict(ref).message}")
    child.retry.later(index.workqueue.now)
