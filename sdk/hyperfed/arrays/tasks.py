"""Names the tasks of an array, and builds the job that runs one."""

import hashlib
import re
import uuid
from typing import NamedTuple

from hyperfed import marks
from hyperfed.jsontypes import Json

ANNOTATION = "hyperfed.io/array"
INDEX_VARIABLE = "HYPERFED_ARRAY_INDEX"
# No vowels, so that no word comes out.
_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_TASK_NAME = re.compile(f"(.+)-[0-9]+-([{_LETTERS}]{{4}})[{_LETTERS}]")
_SHORT_NAME = re.compile("(.+)_([0-9]{1,6})")


class TaskId(NamedTuple):
    """One task in one run of an array. Each `retry` begins a new run."""

    array: str
    array_uid: str
    run: int
    number: int
    """Its index."""

    @classmethod
    def read(cls, mark: str) -> "TaskId":
        array, uid, run, number = mark.split("/")
        return cls(array, uid, int(run), int(number))

    @property
    def mark(self) -> str:
        return "/".join(map(str, self))

    @property
    def name(self) -> str:
        """That of its job. It differs between runs, whose jobs a member may have at once."""
        suffix = _letters_of(self.array_uid) + _LETTERS[self.run % len(_LETTERS)]
        return f"{self.array}-{self.number}-{suffix}"

    @property
    def uid(self) -> str:
        """That of its job. It is the same after a restore, so a job that runs is adopted."""
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.mark))


def _letters_of(array_uid: str) -> str:
    digest = hashlib.blake2b(array_uid.encode(), digest_size=4).digest()
    return "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest)


def is_task_name(name: str, array: str, array_uid: str) -> bool:
    """Whether the name is one that this array may give to a task."""
    match = _TASK_NAME.fullmatch(name)
    return bool(match and match.groups() == (array, _letters_of(array_uid)))


def split_short_name(name: str) -> tuple[str, int] | None:
    """Read `ARRAY_INDEX`, as Slurm names a task. No object's name has an underscore."""
    match = _SHORT_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def task_of(array: Json, run: int, index: int) -> TaskId:
    metadata = array["metadata"]
    return TaskId(metadata["name"], metadata.get("uid", ""), run, index)


def task_marks(array: Json, task: TaskId, *, suspend: bool) -> Json:
    """Return the labels and annotations of the task's job."""
    metadata = array["metadata"]
    notes = {key: text for key, text in metadata["annotations"].items() if key != ANNOTATION}
    return {
        "labels": metadata.get("labels", {}) | {marks.ARRAY_NAME: task.array},
        "annotations": notes | {marks.ARRAY_TASK: task.mark, marks.SUSPEND: str(suspend).lower()},
    }


def render_task(array: Json, task: TaskId, *, suspend: bool = False) -> Json:
    """Return the job of one task of a checked array. It shares the array's spec."""
    own = {"name": task.name, "namespace": array["metadata"]["namespace"], "uid": task.uid}
    return array | {"metadata": own | {"generation": 1} | task_marks(array, task, suspend=suspend)}
