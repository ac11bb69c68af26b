"""Tracks the completions that a batch Job has finished, so that a later attempt skips them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import with_entries, with_value

_MOST_RANGES = 5000
"""Two lists of this many ranges fit into an object's annotations."""
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")

Ranges = list[tuple[int, int]]


def _ranges(*texts: str) -> Ranges:
    """Parse lists of indexes into sorted, disjoint, inclusive ranges. Bad items are skipped."""
    matches = (_RANGE.fullmatch(part) for text in texts for part in text.split(","))
    merged: Ranges = []
    for first, last in sorted((int(m[1]), int(m[2] or m[1])) for m in matches if m):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        elif first <= last:
            merged.append((first, last))
    return merged


def _outside(ranges: Ranges, holes: Ranges) -> Iterator[tuple[int, int]]:
    rest = holes[::-1]
    for start, last in ranges:
        first = start
        while rest and rest[-1][0] <= last:
            if first < rest[-1][0]:
                yield first, rest[-1][0] - 1
            first = max(first, rest[-1][1] + 1)
            if first > last:
                break
            rest.pop()
        if first <= last:
            yield first, last


def _text(ranges: Ranges) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def _count(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


class Progress(NamedTuple):
    succeeded: int = 0
    completed: str = ""
    """Indexes, written as in a Job's status: "0-2,7"."""
    failed: str = ""
    """Indexes that have used up their `backoffLimitPerIndex`."""

    @classmethod
    def union(cls, sources: Iterable["Progress"]) -> "Progress":
        """Merge several views of one Job. Each view includes what was finished before it."""
        if not (views := [view for view in sources if any(view)]):
            return NO_PROGRESS
        completed = _ranges(*(view.completed for view in views))[:_MOST_RANGES]
        failed = [*_outside(_ranges(*(view.failed for view in views)), completed)][:_MOST_RANGES]
        succeeded = _count(completed) or max(view.succeeded for view in views)
        return cls(min(succeeded, 2**31), _text(completed), _text(failed))

    @classmethod
    def of_status(cls, status: Json) -> "Progress":
        indexes = (str(status.get(field) or "") for field in ("completedIndexes", "failedIndexes"))
        return cls.union([cls(max(int(status.get("succeeded") or 0), 0), *indexes)])

    def as_status(self) -> Json:
        fields = zip(("succeeded", "completedIndexes", "failedIndexes"), self, strict=True)
        return {field: value for field, value in fields if value}

    @property
    def finished(self) -> int:
        return self.succeeded + _count(_ranges(self.failed))

    def left_of(self, spec: Json) -> int | None:
        """Return the completions still to do, or None if the Job doesn't set `completions`."""
        completions: int | None = spec.get("completions")
        return None if completions is None else max(completions - self.finished, 0)


NO_PROGRESS = Progress()


def resuming(job: Json, progress: Progress) -> Json:
    """Return the Job with no parallelism, until its agent has put `progress` in its status."""
    notes = {
        marks.PROGRESS: orjson.dumps(progress.as_status()).decode(),
        marks.PARALLELISM: str(job["spec"].get("parallelism", 1)),
    }
    marked = with_entries(job, ("metadata", "annotations"), notes)
    return with_value(marked, ("spec", "parallelism"), 0)


def carried_by(job: Json) -> Progress:
    """Return the progress that `resuming` wrote on the Job."""
    text = value_at(job, ("metadata", "annotations", marks.PROGRESS))
    return Progress.of_status(orjson.loads(text)) if text else NO_PROGRESS
