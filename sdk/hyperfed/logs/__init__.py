"""Defines the types in which the client returns the logs of pods."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, Self, TypedDict

from hyperfed.v1 import logs_pb2 as pb

MOST_POSITIONS = 20_000
SAVED_LINES, SAVED_BYTES = 10_000, 1 << 20
"""The most that the hub saves of one container's log."""


class LogOptions(TypedDict, total=False):
    """The same choices as the flags of `hyperfed logs`. `since` is in seconds."""

    namespace: str | None
    follow: bool
    tail: int | None
    since: int
    step: str
    index: int | None
    child: str
    task: str
    pod: str
    container: str
    all_containers: bool
    previous: bool
    attempt: int


@dataclass(frozen=True, slots=True)
class LogSource:
    """The container that printed a line. `step` is empty outside a flow."""

    cluster: str
    step: str
    child: str
    attempt: int
    task: str
    pod: str
    container: str
    index: int | None = None
    """That of its task, in an array."""

    @classmethod
    def of(cls, origin: pb.LogOrigin, lines: pb.LogLines) -> Self:
        where = origin.cluster, origin.step, origin.child, origin.attempt
        index = origin.index if origin.HasField("index") else None
        return cls(*where, lines.task, lines.pod, lines.container, index)


class LogLine(NamedTuple):
    source: LogSource
    time: str
    """In RFC 3339, by the node's clock."""
    text: str
    """Without its newline. It may hold anything, a terminal's escape sequences too."""
    kept: bool = False
    """Whether it comes from the hub's record of a failure, and not from the pod."""


class LogBatch(NamedTuple):
    """Lines that came together, or a note on why there are none."""

    lines: list[LogLine]
    note: str = ""
    several: bool = True
    """Whether the request may come to cover more than one container."""


def note_position(positions: dict[str, str], lines: pb.LogLines) -> None:
    """Record where to resume. If the table is full, drop the longest silent source."""
    source = lines.source[:200]
    if positions.pop(source, None) is None and len(positions) >= MOST_POSITIONS:
        del positions[next(iter(positions))]
    positions[source] = lines.position[:60]


def lines_of(origin: pb.LogOrigin, lines: pb.LogLines, kept: bool) -> Iterator[LogLine]:
    source = LogSource.of(origin, lines)
    for line in lines.text.decode(errors="replace").split("\n")[:-1]:
        time, _, text = line.partition(" ")
        yield LogLine(source, time, text.removesuffix("\r"), kept)


@dataclass(frozen=True, slots=True)
class Failure:
    """A container that exited with an error."""

    source: LogSource
    node: str
    exit_code: int
    reason: str
    restarts: int
    time: datetime
    lines: tuple[str, ...]
    trouble: str
    """Why there are no lines."""

    @classmethod
    def of(cls, told: pb.Failure) -> Self:
        return cls(
            LogSource.of(told.origin, told.lines),
            told.node,
            told.exit_code,
            told.reason,
            told.restarts,
            datetime.fromtimestamp(told.finished_at, UTC),
            tuple(line.text for line in lines_of(told.origin, told.lines, True)),
            told.trouble,
        )
