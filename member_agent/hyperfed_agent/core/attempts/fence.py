"""Stops a job that has a fence when the hub has been unreachable for longer than that fence.

The hub may then start the job elsewhere without two copies running. The fence is also kept in an
annotation on the job, for an agent that has no orders.
"""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.attempts import reconcile
from hyperfed_agent.core.model import Job, cause
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.lease import Lease
from hyperfed_agent.core.workqueue import Retry

_RETRY_SECONDS = 2
_MARK_PATH = "/metadata/annotations/" + marks.FENCE.replace("/", "~1")


def enforce(index: AttemptIndex, lease: Lease, child: Child) -> bool:
    """Stop the attempt if its lease has expired. Returns whether it is being stopped."""
    record, workqueue = child.record, index.workqueue
    if child.finished:
        return False
    if not record.fenced:
        if not (child.present and child.fence and lease.has_run_out(child.key, child.fence)):
            return False
        child.retry, child.error = Retry(), None
        index.save(child, record._replace(fenced=True))
    if not (child.job and child.job.deleted_at) and workqueue.reached(child.key, child.retry.due):
        workqueue.start(child.key, record.ref, _stop(index, child))
    return True


def _stop(index: AttemptIndex, child: Child) -> Action[None]:
    yield from reconcile.look_for_end(index, child)
    if child.lives and not child.finished:
        yield from reconcile.delete(index, child)
    # The hub may be about to start another copy, so the usual backoff is too slow.
    child.retry.due = min(child.retry.due, index.workqueue.now + _RETRY_SECONDS)


def keep_mark(index: AttemptIndex, child: Child) -> None:
    job = child.job
    if not job or job.ended or job.deleted_at or child.fence == child.fence_mark:
        child.fence_retry, child.fence_error = Retry(), None
    elif index.workqueue.reached(child.key, child.fence_retry.due):
        index.workqueue.start(child.key, job.ref, _mark(index, child, job, child.fence))


def _mark(index: AttemptIndex, child: Child, job: Job, fence: float) -> Action[None]:
    text = ownership.fence_text(fence)
    change: Json = {"op": "add", "path": _MARK_PATH, "value": text}
    if not fence:
        change = {"op": "remove", "path": _MARK_PATH}
    elif not job.annotated:
        change = {"op": "add", "path": "/metadata/annotations", "value": {marks.FENCE: text}}
    guard = {"op": "test", "path": "/metadata/uid", "value": job.uid}
    reply = yield Request("patch", job.ref, operations=(guard, change))
    child.fence_retry.later(index.workqueue.now, 1, 60)
    if not reply.ok:
        child.fence_error = cause("PatchRefused", f"its fence wasn't changed: {reply.message}")
    elif child.job == job:  # Otherwise the watch will deliver the new value.
        child.fence_mark = ownership.fence_of(reply.body)
