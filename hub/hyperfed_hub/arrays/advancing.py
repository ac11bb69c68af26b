"""Notes the tasks of an array that have ended, and chooses those that join the queue next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hyperfed.arrays.indexes import IndexSet
from hyperfed.kinds.workload import Workload
from hyperfed.shortening import shortened
from hyperfed_hub.arrays.records import ArrayRecord, FailedTask, Task
from hyperfed_hub.model.records import Outcome
from hyperfed_hub.model.text import counted

FEWEST_QUEUED, MOST_QUEUED = 4, 100
"""Between these, as many tasks may wait in the queue as have a cluster.

So their number doubles while there is room, and a job that comes later waits behind no more than
one round of them.
"""
MOST_FAILURES = 10
_LONGEST_MESSAGE = 300
_DELETED = Outcome("Failed", "Deleted", "its job was deleted", 0)


class Turn(NamedTuple):
    record: ArrayRecord
    create: Sequence[int] = ()
    """The indexes whose jobs must be stored in one write with the record."""
    update: Mapping[str, bool] = {}
    """The UIDs of the jobs to rewrite, each with whether it is to be suspended."""
    blocked: int | None = None
    """A task that is due, and whose job can't be made yet."""


def unfinished(record: ArrayRecord, tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if task.id.run == record.run and not task.outcome]


def advance(
    workload: Workload,
    record: ArrayRecord,
    tasks: Sequence[Task],
    now: float,
    is_free: Callable[[int], bool],
    most: int,
) -> Turn:
    """`tasks` are all that have a job. `is_free` says whether an index's job can be made now."""
    array, options = workload.options.array, workload.options
    assert array
    if record.outcome:
        return Turn(record)
    record = _with_ends(record, tasks)
    unbegun = record.unbegun(array.indexes)
    if not (record.active or unbegun):
        return Turn(replace(record, outcome=_outcome(record, now), held=False))
    if record.held and "suspend" not in options.given:
        return Turn(record)
    live = unfinished(record, tasks)
    placed = [task for task in live if task.placed]
    # Those in the queue keep their places, or two could start for one while they change over.
    queued = sorted((t for t in live if not t.placed), key=lambda t: (t.suspended, t.id.number))
    allowed = 0 if options.suspend else max((array.limit or len(array.indexes)) - len(placed), 0)
    wanted = [(task, position >= allowed) for position, task in enumerate(queued)]
    wanted += ((task, options.suspend) for task in placed)
    update = {t.uid: suspend for t, suspend in wanted if t.outdated or t.suspended != suspend}
    # Those that have lapsed wait too, or each would make way for another without end.
    lapsed = sum(task.lapsed for task in placed)
    may_wait = max(min(len(placed) - lapsed, MOST_QUEUED), FEWEST_QUEUED) - lapsed
    room = min(allowed, may_wait) - len(queued)
    due = list(islice(unbegun, min(room, most))) if room > 0 else []
    create = list(filter(is_free, due))
    record = replace(record, active=record.active | IndexSet.of(create), held=False)
    return Turn(record, create, update, min({*due} - {*create}, default=None))


def _with_ends(record: ArrayRecord, tasks: Sequence[Task]) -> ArrayRecord:
    """A job is made together with its index in `active`, so one that is missing was deleted."""
    outcomes = {task.id.number: task.outcome for task in tasks if task.id.run == record.run}
    ends = {index: end for index in record.active if (end := outcomes.get(index, _DELETED))}
    if not ends:
        return record
    failed = [index for index, end in ends.items() if end.type != "Completed"]
    failures = (
        FailedTask(index, ends[index].reason, shortened(ends[index].message, _LONGEST_MESSAGE))
        for index in failed[: MOST_FAILURES - len(record.failures)]
    )
    return replace(
        record,
        active=record.active - IndexSet.of(ends),
        succeeded=record.succeeded | IndexSet.of(ends.keys() - failed),
        failed=record.failed | IndexSet.of(failed),
        failures=(*record.failures, *failures),
    )


def _outcome(record: ArrayRecord, now: float) -> Outcome:
    tasks = counted(len(record.succeeded) + len(record.failed), "task")
    if not record.failed:
        return Outcome("Completed", "AllTasksSucceeded", f"{tasks} succeeded", now)
    message = f"{len(record.failed)} of {tasks} failed: {record.failed.text(60)}"
    return Outcome("Failed", "SomeTasksFailed", message, now)
