"""Looks up stored objects and kinds by the names that callers give."""

from itertools import islice

from hyperfed.arrays.tasks import split_short_name, task_of
from hyperfed.errors import NotFoundError
from hyperfed.jsontypes import Json
from hyperfed.registry import BATCH_JOB, DEFINITIONS, VCJOB, Kind, kind_of, kinds_added_by
from hyperfed.registry import find_kind as find_known_kind
from hyperfed_services.store.format import Name, Stored
from hyperfed_services.store.listers import Listers


def find(listers: Listers, kind: Kind, name: Name) -> Stored:
    if stored := listers.objects[kind].get(name):
        return stored
    short = split_short_name(name[1])
    if short and (array := listers.objects[kind].get((name[0], short[0]))) and array.array:
        if job := task_job(listers, array, short[1]):
            return job
        why = "has no job now" if short[1] in array.array.indexes else "doesn't exist"
        raise NotFoundError(f"task {short[1]} of {kind.key} {short[0]} {why}; describe the array")
    where = f" in namespace {name[0][:63]}" if name[0] else ""
    if kind is VCJOB and name in listers.objects[BATCH_JOB]:
        where += f"; for the batch Job of that name, write {BATCH_JOB.key} or job.batch"
    elif kind.runs:
        others = (k for k, held in listers.objects.items() if k.runs and name in held)
        where += "".join(f"; did you mean {other.key}/{name[1]}?" for other in islice(others, 1))
    raise NotFoundError(f"there is no {kind.key} {name[1][:253]}{where}")


def task_job(listers: Listers, array: Stored, index: int) -> Stored | None:
    """The job that a task has in its array's present run."""
    run = listers.array_records.get(array.uid, {}).get("run", 1)
    return listers.workloads.get(task_of(array.object, run, index).uid)


def existing(obj: Json, listers: Listers) -> Stored | None:
    metadata = obj["metadata"]
    return listers.objects[kind_of(obj)].get((metadata.get("namespace", ""), metadata["name"]))


def stored_definitions(listers: Listers) -> list[Stored]:
    return [stored for kind in DEFINITIONS for stored in listers.objects[kind].values()]


def definitions(listers: Listers) -> list[Json]:
    return [stored.object for stored in stored_definitions(listers)]


def find_kind(word: str, listers: Listers) -> Kind:
    """A built-in kind, or one that a stored definition adds."""
    return find_known_kind(word, kinds_added_by(s.object for s in stored_definitions(listers)))
