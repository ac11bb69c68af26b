"""Builds an array's status, whose size doesn't grow with the number of its tasks."""

from collections import Counter
from collections.abc import Sequence
from heapq import nsmallest

from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import Workload
from hyperfed.registry import HYPERJOB
from hyperfed_hub.arrays.advancing import unfinished
from hyperfed_hub.arrays.records import ArrayRecord, FailedTask, Task
from hyperfed_hub.status.rollup import end_of

_LISTED_TASKS = 10
_LONGEST_INDEXES = 2000


def array_status(
    workload: Workload, record: ArrayRecord, tasks: Sequence[Task] = (), blocked: int | None = None
) -> Json:
    array, live = workload.options.array, unfinished(record, tasks)
    assert array
    paused = workload.options.suspend or record.held
    left = len(array.indexes) - len(record.succeeded) - len(record.failed)
    running, placed = sum(t.phase == "Running" for t in live), sum(t.placed for t in live)
    queued = [task.id.number for task in live if not (task.placed or task.suspended)]
    listed = nsmallest(_LISTED_TASKS, live, key=lambda t: (not t.message, t.id.number))
    details = {
        "total": len(array.indexes),
        "succeeded": len(record.succeeded),
        "failed": len(record.failed),
        "running": running,
        "waiting": left - running,
        "backlog": 0 if paused else left - placed - len(queued),
        "limit": array.limit,
        "run": record.run,
        "succeededIndexes": record.succeeded.text(_LONGEST_INDEXES),
        "failedIndexes": record.failed.text(_LONGEST_INDEXES),
        "nextIndex": None if paused else min(queued, default=None),
        "clusters": dict(Counter(name for task in live for name in task.clusters)),
        "tasks": list(map(_task, listed)),
        "failures": list(map(_failure, record.failures)),
    }
    if record.outcome:
        phase = record.outcome.type
    elif workload.options.suspend or (record.held and not placed):
        phase = "Suspended"
    else:
        phase = "Running" if running else "Starting" if placed else "Pending"
    status = {
        "phase": phase,
        "observedGeneration": workload.generation,
        "array": _present(details),
        "running": sum(task.pods for task in live) or None,
        "waiting": _waiting(workload, record, placed, blocked) if left > placed else None,
    }
    if workload.kind is not HYPERJOB:
        status["state"] = {"phase": phase if record.outcome or running else "Pending"}
    return _present(status) | (end_of(workload, record.outcome) if record.outcome else {})


def _waiting(
    workload: Workload, record: ArrayRecord, placed: int, blocked: int | None
) -> Json | None:
    """The reasons that aren't the scheduler's."""
    limit = workload.options.array and workload.options.array.limit
    if record.held:
        message = "was restored, and starts no further task"
        hint = "`hyperfed resume` starts the rest, also those that ended after the backup"
    elif workload.options.suspend:
        return None
    elif blocked is not None:
        message = f"task {blocked} waits until an earlier job of its name is gone"
        hint = ""
    elif limit and placed >= limit:
        message = f"at its limit of {limit} at a time"
        hint = f"to change that, edit %{limit} in the annotation hyperfed.io/array"
    else:
        return None
    return {"message": message, "never": False, "reasons": [], "hints": [hint] if hint else []}


def _task(task: Task) -> Json:
    where = {"phase": task.phase, "clusters": list(task.clusters), "message": task.message}
    return _present({"index": task.id.number, "name": task.id.name, **where})


def _failure(failure: FailedTask) -> Json:
    why = {"reason": failure.reason, "message": failure.message, "exitCode": failure.exit_code}
    return _present({"index": failure.index, **why})


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
