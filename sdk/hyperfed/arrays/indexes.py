"""Reads and writes sets of indexes in the notation of Slurm's `--array`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hyperfed.manifests.validation.report import show

MAX_TASKS = 100_000
MAX_INDEX = 999_999
_LONGEST_TEXT = 64 << 10
_NUMBER = "([0-9]{1,9})"
_RANGE = re.compile(f"{_NUMBER}(?:-{_NUMBER}(?::{_NUMBER})?)?")
_MEMBER = re.compile("1")


@dataclass(frozen=True, slots=True, repr=False)
class IndexSet:
    """A set of indexes as a bitmap, so that no pattern of them takes more than a bit for each."""

    bits: int = 0

    @classmethod
    def of(cls, indexes: Iterable[int]) -> "IndexSet":
        given = list(indexes)
        bitmap = bytearray(max(given, default=0) // 8 + 1)
        for index in given:
            bitmap[index // 8] |= 1 << index % 8
        return cls(int.from_bytes(bitmap, "little"))

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __contains__(self, index: int) -> bool:
        return bool(self.bits >> index & 1)

    def __iter__(self) -> Iterator[int]:
        return (match.start() for match in _MEMBER.finditer(self._digits()))

    def __or__(self, other: "IndexSet") -> "IndexSet":
        return IndexSet(self.bits | other.bits)

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        return IndexSet(self.bits & ~other.bits)

    def __repr__(self) -> str:
        return f"IndexSet({self.text(100)})"

    @property
    def last(self) -> int:
        return self.bits.bit_length() - 1

    def _digits(self) -> str:
        return f"{self.bits:b}"[::-1]

    def text(self, most: int) -> str:
        """Return it in Slurm's notation. Beyond `most` characters, "..." stands for the rest."""
        parts: list[str] = []
        for part in self._ranges():
            if (most := most - len(part) - 1) < -1:
                return ",".join([*parts, "..."])
            parts.append(part)
        return ",".join(parts)

    def _ranges(self) -> Iterator[str]:
        digits, last = self._digits(), -1
        while (first := digits.find("1", last + 1)) >= 0:
            step = max(digits.find("1", first + 1) - first, 1)
            run = re.compile(f"1(?:0{{{step - 1}}}1)*+").match(digits, first)
            assert run
            last = run.end() - 1
            if last - first < (1 if step == 1 else 3 * step):
                yield str(last := first)
            else:
                yield f"{first}-{last}" + f":{step}" * (step > 1)


class Array(NamedTuple):
    """The value of `hyperfed.io/array`."""

    indexes: IndexSet
    limit: int | None = None
    """How many tasks may run at a time."""


def parse_array(text: str) -> Array:
    """Read a value such as `0-99`, `1,3,5-9` or `0-100:5%10`. Raises ValueError."""
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"is longer than {_LONGEST_TEXT:,} characters; write ranges such as 0-99")
    listed, percent, limit = map(str.strip, text.partition("%"))
    if percent and not (re.fullmatch(_NUMBER, limit) and int(limit)):
        raise ValueError(
            f"{show('%' + limit)} must say how many tasks may run at a time, such as %10; "
            "leave it out for no limit"
        )
    ranges = [_range(part.strip()) for part in listed.split(",")]
    if (count := sum(map(len, ranges))) > MAX_TASKS:
        raise ValueError(f"{count:,} tasks are over the limit of {MAX_TASKS:,} for an array")
    digits = bytearray(b"0") * max(each.stop for each in ranges)
    for each in ranges:
        digits[each.start : each.stop : each.step] = b"1" * len(each)
    return Array(IndexSet(int(digits[::-1], 2)), int(limit) if percent else None)


def _range(text: str) -> range:
    if not (match := _RANGE.fullmatch(text)):
        raise ValueError(f"{show(text)} is not an index or a range such as 7, 0-99 or 0-100:5")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise ValueError(f"the range {text} ends before it begins")
    if not step:
        raise ValueError(f"the step of {text} must be at least 1")
    if last > MAX_INDEX:
        raise ValueError(f"{last} is over the highest index, which is {MAX_INDEX}")
    return range(first, last + 1, step)
