"""Validates users' writes that concern arrays or their tasks."""

from collections.abc import Iterator

from hyperfed.arrays.tasks import ANNOTATION, is_task_name
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.annotations import PREFIX, path_of
from hyperfed_hub.lifecycle.validation import first_difference
from hyperfed_services.controllers.arrays.storage import array_key, array_record
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers

_AGAIN = "delete it and apply it again, or use a new name"


def array_problems(
    listers: Listers, old: Stored | None, new: Stored, expect: dict[str, int]
) -> Iterator[Problem]:
    """`new` is a new or edited workload. `expect` gets the revisions that the answer rests on."""
    if old and (task := old.array_task):
        message = f"{old.name[1]} is a task of the array {task.array}, and can't be changed alone"
        yield Problem(message, hint="change the array, or delete the task to count it as failed")
    elif old and (old.array or new.array):
        yield from _edit_problems(listers, old, new, expect)
    elif not old and listers.arrays:
        (namespace, name), table = new.name, listers.objects[new.kind]
        array = table.get((namespace, name.rsplit("-", 2)[0]))
        if array and array.array and is_task_name(name, array.name[1], array.uid):
            yield Problem(f"is reserved for a task of the array {array.name[1]}", "metadata.name")
    target = new.workload and new.workload.options.same_cluster_as
    for other in listers.arrays.values() if target else ():
        if target and other.name == (new.name[0], target.name) and other.kind.key in target.kinds:
            message = f"{target} is an array, whose tasks have no one cluster"
            yield Problem(message, path_of("same-cluster-as"))


def _edit_problems(
    listers: Listers, old: Stored, new: Stored, expect: dict[str, int]
) -> Iterator[Problem]:
    if not (old.array and new.array):
        yield Problem("can't be added to a job or removed from it", path_of("array"), _AGAIN)
    elif old.array.indexes != new.array.indexes:
        yield Problem("the indexes can't change; only %N can", path_of("array"), _AGAIN)
    elif path := _fixed_field_changed(old, new):
        expect[array_key(old.uid)] = listers.revision_of(array_key(old.uid))
        outcome = array_record(listers, old.uid).outcome
        if not outcome:
            free = "%N, time-limit and most labels"
            message = f"can't change until the array has ended; only {free} can"
            yield Problem(message, path, _AGAIN)
        elif outcome.type != "Failed":
            yield Problem(f"can't change: {old.name[1]} has ended as {outcome.type}", path, _AGAIN)


def _fixed_field_changed(old: Stored, new: Stored) -> str:
    """Some labels count too, such as a queue's, since a change of those replaces a running job."""
    assert old.workload
    assert new.workload
    before, after = _fixed(old.object), _fixed(new.object)
    if before == after and not old.kind.adapter.runs_as_vcjobs:
        [was], [now] = old.workload.groups.values(), new.workload.groups.values()
        before, after = was.template.job.fixed_part(), now.template.job.fixed_part()
    return first_difference(before, after).removeprefix(".") if before != after else ""


def _fixed(obj: Json) -> Json:
    """Returns what all the tasks of one run have in common."""
    notes = obj["metadata"]["annotations"]
    free = ANNOTATION, PREFIX + "suspend", PREFIX + "time-limit"
    options = {key: text for key, text in notes.items() if key.startswith(PREFIX)}
    return obj | {"metadata": {"annotations": {k: options[k] for k in options.keys() - free}}}


def refuse_if_ended_task(listers: Listers, stored: Stored) -> None:
    """Deleting it before its array has noted the end would make a success count as a failure."""
    placement = listers.placements.get(stored.uid)
    if (task := stored.array_task) and placement and placement.outcome:
        raise InvalidError(
            f"task {task.number} of the array {task.array} has ended, and the array removes its job"
        )
