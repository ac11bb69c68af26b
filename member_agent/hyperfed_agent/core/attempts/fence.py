"""Stops attempts whose lease has run out, and keeps their fence written on their objects."""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.attempts import reconcile
from hyperfed_agent.core.model import Job, cause
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import Roster
from hyperfed_agent.core.state.lease import Lease
from hyperfed_agent.core.workqueue import Retry

_RETRY_SECONDS = 2
_MARK_PATH = "/metadata/annotations/" + marks.FENCE.replace("/", "~1")


def enforce(roster: Roster, lease: Lease, child: Child) -> bool:
    """Whether a living attempt is being stopped, so that nothing else is to be done for it."""
    record, agenda = child.record, roster.agenda
    if child.finished:
        return False
    if not record.fenced:
        if not (child.present and child.fence and lease.has_run_out(child.key, child.fence)):
            return False
        child.retry, child.setback = Retry(), None
        roster.save(child, record._replace(fenced=True))
    if not (child.job and child.job.deleted_at) and agenda.reached(child.key, child.retry.due):
        agenda.start(child.key, record.ref, _stop(roster, child))
    return True


def _stop(roster: Roster, child: Child) -> Errand[None]:
    yield from reconcile.look_for_end(roster, child)
    if child.lives and not child.finished:
        yield from reconcile.delete(roster, child)
    # The hub may be about to start another copy, so the usual backoff is too slow.
    child.retry.due = min(child.retry.due, roster.agenda.now + _RETRY_SECONDS)


def keep_mark(roster: Roster, child: Child) -> None:
    job = child.job
    if not job or job.ended or job.deleted_at or child.fence == child.fence_mark:
        child.mark_retry, child.mark_setback = Retry(), None
    elif roster.agenda.reached(child.key, child.mark_retry.due):
        roster.agenda.start(child.key, job.ref, _mark(roster, child, job, child.fence))


def _mark(roster: Roster, child: Child, job: Job, fence: float) -> Errand[None]:
    text = ownership.fence_text(fence)
    change: Json = {"op": "add", "path": _MARK_PATH, "value": text}
    if not fence:
        change = {"op": "remove", "path": _MARK_PATH}
    elif not job.annotated:
        change = {"op": "add", "path": "/metadata/annotations", "value": {marks.FENCE: text}}
    guard = {"op": "test", "path": "/metadata/uid", "value": job.uid}
    reply = yield Request("patch", job.ref, operations=(guard, change))
    child.mark_retry.later(roster.agenda.now, 1, 60)
    if not reply.ok:
        child.mark_setback = cause("PatchRefused", f"its fence wasn't changed: {reply.message}")
    elif child.job == job:  # Otherwise the watch is moving, and will tell.
        child.fence_mark = ownership.fence_of(reply.body)
