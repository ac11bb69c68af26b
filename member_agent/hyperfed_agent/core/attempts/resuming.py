"""Writes the progress of earlier attempts into a new batch Job's status, then lets it create pods.

The Job controller treats the status as its record of finished work. Everything that these two steps
need is stored on the Job, so any agent can finish them.
"""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.paths import pointer
from hyperfed_agent.core.model import Job, cause
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, AttemptIndex

_PARALLELISM = "/spec/parallelism"


def resume(index: AttemptIndex, child: Child, job: Job) -> Action[None]:
    # The cache may be behind, and a Job that has pods has finished more than this.
    guards: tuple[Json, ...] = (
        {"op": "test", "path": "/metadata/uid", "value": job.uid},
        {"op": "test", "path": _PARALLELISM, "value": 0},
    )
    status = (
        {"op": "add", "path": f"/status/{field}", "value": value}
        for field, value in job.carried.as_status().items()
    )
    reply = yield Request("patch", job.ref, operations=(*guards, *status), subresource="status")
    if reply.ok:
        release: tuple[Json, ...] = (
            {"op": "replace", "path": _PARALLELISM, "value": job.withheld_parallelism},
            {"op": "remove", "path": pointer(("metadata", "annotations", marks.PARALLELISM))},
        )
        reply = yield Request("patch", job.ref, operations=(*guards, *release))
    message = f"can't tell {job.ref} what earlier attempts have finished: {reply.message}"
    child.error = None if reply.ok else cause("PatchRefused", message)
    child.retry.later(index.workqueue.now, WATCH_LAG_SECONDS if reply.ok else 1)
