"""Reads from the store what an array's decisions need to know of its tasks."""

from dataclasses import replace

from hyperfed.arrays.tasks import task_marks, task_of
from hyperfed.jsontypes import Json
from hyperfed.shortening import shortened
from hyperfed_hub.arrays.records import ArrayRecord, Task
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers

_LONGEST_MESSAGE = 300


def read_task(listers: Listers, array: Stored, job: Stored) -> Task:
    assert job.workload
    assert job.array_task
    placement, status = listers.placements.get(job.uid), listers.statuses.get(job.uid, {})
    outcome, suspended = placement.outcome if placement else None, job.workload.options.suspend
    children = placement.children.values() if placement else ()
    clusters = sorted({child.cluster for child in children if child.placed or outcome} - {""})
    wanted = task_marks(array.object, job.array_task, suspend=suspended)
    # A job's first status is stored only after a while.
    unseen = "Suspended" if suspended else "Starting" if clusters else "Pending"
    reports = status.get("children", ()) if clusters else ()
    message = next((each["message"] for each in reports if _is_troubled(each)), "")
    return Task(
        id=job.array_task,
        uid=job.uid,
        outcome=outcome,
        placed=any(child.placed for child in children),
        lapsed=any(child.lapsed for child in children),
        clusters=tuple(clusters),
        suspended=suspended,
        outdated=any(job.object["metadata"].get(field) != own for field, own in wanted.items()),
        phase=status.get("phase", unseen) if clusters else unseen,
        pods=sum(each.get("running", 0) for each in reports),
        message=shortened(message, _LONGEST_MESSAGE),
    )


def _is_troubled(child: Json) -> bool:
    return "message" in child and child["phase"] != "Completed"


def with_failures(
    listers: Listers, array: Stored, record: ArrayRecord
) -> tuple[ArrayRecord, list[Json]]:
    """Adds the exit codes of the first failed tasks, and returns a failed container of each.

    A task's own record of failures goes with its job, so the array keeps a copy.
    """
    known = listers.failures.get(array.uid, {}).get("failures", ())
    copies, failures = {each["origin"]["index"]: each for each in known}, []
    for task in record.failures:
        uid = task_of(array.object, record.run, task.index).uid
        if own := listers.failures.get(uid, {}).get("failures"):
            # The first failure of the last attempt.
            cause = max(own, key=lambda each: each["origin"].get("attempt", 0))
            copies[task.index] = cause | {"origin": cause["origin"] | {"index": task.index}}
        failures.append(replace(task, exit_code=copies.get(task.index, {}).get("exitCode")))
    kept = [copies[task.index] for task in failures if task.index in copies]
    return replace(record, failures=tuple(failures)), kept
