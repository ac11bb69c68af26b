"""What is done for an attempt after its creation: finding it, editing it and removing it."""

import orjson

from hyperfed import marks
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.attempts import owned_objects, volumes
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.kinds.kinds import read_job, runnable
from hyperfed_agent.core.model import Job, Order, cause
from hyperfed_agent.core.requests import Errand, Reply, Request
from hyperfed_agent.core.resources import CLAIM, POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, Roster
from hyperfed_agent.core.state.pod_index import describe_pod
from hyperfed_agent.core.workqueue import Retry


def confirm(roster: Roster, child: Child) -> Errand[None]:
    """Ask the API server about an object that the cache lacks."""
    ref = child.record.ref
    reply = yield Request("get", ref)
    if child.job or not child.lives:
        return
    if not _settle(roster, child, reply):
        child.retry.later(roster.agenda.now)


def patch(roster: Roster, child: Child, job: Job, order: Order) -> Errand[None]:
    guard = {"op": "test", "path": "/metadata/uid", "value": job.uid}
    try:
        operations = (guard, *orjson.loads(order.patch))
    except (orjson.JSONDecodeError, TypeError):
        reply = Reply(400, message="the hub's patch isn't a JSON list")
    else:
        if bar := roster.bar(job.ref):
            reply = Reply(403, message=bar)
        else:
            reply = yield Request("patch", job.ref, operations=operations)
    if reply.ok:
        shown = child.job and child.job.revision >= order.revision
        child.patched, child.setback = 0 if shown else order.revision, None
    elif child.order == order:
        message = f"revision {order.revision} wasn't applied: {reply.message}"
        child.setback = cause("PatchRefused", message)
        child.retry.later(roster.agenda.now, 1, 60)


def remove(roster: Roster, child: Child) -> Errand[None]:
    """Take one step towards GONE."""
    ref = child.record.ref
    if ref.type == CLAIM:
        if failure := (yield from volumes.remove(roster, child)):
            _fail(roster, child, failure)
        else:
            yield from _bury(roster, child)
    elif not runnable(ref.type) and child.record.created:
        _fail(roster, child, Reply(501, message="this agent doesn't know that kind"))
    elif not runnable(ref.type):
        yield from _bury(roster, child)
    elif not child.record.uid:
        yield from _confirm_no_object(roster, child)
    elif child.lives:
        reply = yield from look_for_end(roster, child)
        if reply and not (reply.ok or reply.missing):
            # Deleting it unread could erase a success, and the child would run again.
            _fail(roster, child, reply)
            return
        if reply and child.record.ended:
            # Freezes the phase, which a watch that lags would otherwise take back.
            roster.save(child, child.record._replace(deleted=True))
        if child.lives and child.intent == pb.INTENT_REMOVE:
            yield from delete(roster, child)
    else:
        yield from _confirm_no_pods(roster, child)


def _confirm_no_object(roster: Roster, child: Child) -> Errand[None]:
    reply = yield Request("get", child.record.ref)
    if child.job:
        return
    # Where the kind isn't served or allowed, we can vouch only for what we never created.
    never_sent = not child.record.created and child.unsure_until is None
    barred = reply.status == 404 or (reply.status == 403 and roster.sight(child).refuses)
    if not _settle(roster, child, reply) and not (barred and never_sent):
        _fail(roster, child, reply)
    elif child.record.uid:
        child.retry = Retry()
    elif strays := roster.strays(child):
        # Another agent may have created and deleted it, and never told the hub its UID.
        child.setback = cause("PodsRemain", f"waiting for {strays.describe()} to go")
        child.retry.later(roster.agenda.now, limit=WATCH_LAG_SECONDS)
    else:
        yield from _bury(roster, child)


def look_for_end(roster: Roster, child: Child) -> Errand[Reply | None]:
    """Record an end that the watch hasn't shown, before a deletion. None if that needs no read."""
    if child.record.ended or child.record.deleted:
        return None
    reply = yield Request("get", child.record.ref)
    if reply.ok and not child.record.ended:
        job = read_job(roster.cluster, child.record.ref.type, reply.body)
        if job.uid == child.record.uid:
            roster.note_progress(child, job)
        if job.uid == child.record.uid and job.ending:
            roster.note_phase(child, job, child.record)
    return reply


def reread(roster: Roster, child: Child) -> Errand[None]:
    """The status that couldn't be read may be the job's last, and then no event will follow."""
    yield from look_for_end(roster, child)
    child.retry.later(roster.agenda.now, 1, 60)


def delete(roster: Roster, child: Child) -> Errand[None]:
    # In the foreground, because objects between the job and its pods could make new pods after we
    # had seen the last one go. And if a VCJob goes before its pods, Volcano's controller retries
    # dropping the name from its cache, and a late retry makes it ignore the next job of that name.
    reply = yield Request(
        "delete", child.record.ref, uid=child.record.uid, propagation="Foreground"
    )
    if reply.status == 409:  # Either another object has the name, or a write raced ours.
        reply = yield Request("get", child.record.ref)
        if not _settle(roster, child, reply):
            _fail(roster, child, reply)
        elif child.lives:
            child.retry.later(roster.agenda.now)
    elif reply.missing:
        roster.lost(child)
    elif not reply.ok:
        _fail(roster, child, reply)
    elif child.lives:
        child.setback = None
        child.retry.later(roster.agenda.now, WATCH_LAG_SECONDS)


def _confirm_no_pods(roster: Roster, child: Child) -> Errand[None]:
    ref, uid = child.record.ref, child.record.uid
    label = f"{marks.POD_OWNER}={child.label}" if child.label else f"{vcjob.JOB_LABEL}={ref.name}"
    selector = {"labelSelector": label}
    reply = yield Request("list", POD.at(ref.namespace), params=selector)
    if not reply.ok:
        _fail(roster, child, reply)
        return
    for pod in reply.body.get("items") or ():
        owners = pod["metadata"].get("ownerReferences") or ()
        if child.label or any(owner["uid"] == uid for owner in owners):
            which = describe_pod(pod["metadata"]["name"], pod["spec"].get("nodeName", ""))
            child.setback = cause("PodsRemain", f"waiting for {which} to go")
            child.retry.later(roster.agenda.now)
            return
    if not roster.brood(child).pods:
        yield from _bury(roster, child)


def _settle(roster: Roster, child: Child, reply: Reply) -> bool:
    """Record what a read of the attempt's name showed. False if it showed nothing."""
    if reply.ok:
        job = read_job(roster.cluster, child.record.ref.type, reply.body)
        if roster.owner_of(job) is child:
            roster.found(child, job)
            return True
    if reply.ok or reply.missing:
        roster.lost(child)
    return reply.ok or reply.missing


def _bury(roster: Roster, child: Child) -> Errand[None]:
    if child.record.companions:
        if failure := (yield from owned_objects.remove(roster, child)):
            _fail(roster, child, failure)
        return  # Anything may have changed meanwhile, so the next look decides.
    child.job, child.present, child.setback = None, False, None
    roster.save(child, child.record._replace(gone=True))


def _fail(roster: Roster, child: Child, reply: Reply) -> None:
    ref = child.record.ref
    child.setback = cause("RemovalFailed", f"can't remove {ref}: {reply.verdict(ref).message}")
    child.retry.later(roster.agenda.now)
