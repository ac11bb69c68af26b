"""Defines what is stored of an array, and what its decisions see of a task's job.

An index is in at most one of the record's sets, and moves

    none -> active -> succeeded | failed

and from failed back to none for a retry. `ArrayRecord` and `FailedTask` are the stored format: a
new field needs a default, and no field may change its meaning.
"""

import base64
import zlib
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from hyperfed.arrays.indexes import IndexSet
from hyperfed.arrays.tasks import TaskId
from hyperfed.errors import InvalidError
from hyperfed_hub.model.records import Outcome


def _packed(indexes: IndexSet) -> str:
    bitmap = indexes.bits.to_bytes(indexes.last // 8 + 1, "little")
    return base64.b64encode(zlib.compress(bitmap, 1)).decode()


def _unpacked(text: str) -> IndexSet:
    return IndexSet(int.from_bytes(zlib.decompress(base64.b64decode(text)), "little"))


StoredIndexes = Annotated[IndexSet, PlainValidator(_unpacked), PlainSerializer(_packed, str)]


@dataclass(frozen=True, slots=True)
class FailedTask:
    index: int
    reason: str
    message: str
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class ArrayRecord:
    run: int = 1
    active: StoredIndexes = field(default_factory=IndexSet)
    """The tasks that have a job in this run, and whose end isn't noted yet."""
    succeeded: StoredIndexes = field(default_factory=IndexSet)
    failed: StoredIndexes = field(default_factory=IndexSet)
    failures: tuple[FailedTask, ...] = ()
    """The first few of this run."""
    outcome: Outcome | None = None
    held: bool = False
    """It was restored from a backup, and starts nothing until it is resumed."""

    def unbegun(self, indexes: IndexSet) -> IndexSet:
        return indexes - self.active - self.succeeded - self.failed


class Task(NamedTuple):
    """A task that has a job."""

    id: TaskId
    uid: str
    outcome: Outcome | None
    placed: bool
    lapsed: bool
    """It is placed, but doesn't start there, so its room has gone back to other work."""
    clusters: tuple[str, ...]
    suspended: bool
    outdated: bool
    """Its labels or annotations aren't the array's, as after an edit or a restore."""
    phase: str
    pods: int
    """The running ones."""
    message: str


def retried(record: ArrayRecord, title: str) -> ArrayRecord:
    if record.outcome is None:
        raise InvalidError(f"{title} hasn't ended; only a failed array can be retried")
    if record.outcome.type != "Failed":
        raise InvalidError(f"{title} has succeeded; `hyperfed rerun` runs it again")
    return ArrayRecord(run=record.run + 1, succeeded=record.succeeded)


def restored_array(record: ArrayRecord) -> ArrayRecord:
    """Tasks may have run since the backup, and been removed again."""
    return record if record.outcome else replace(record, held=True)
