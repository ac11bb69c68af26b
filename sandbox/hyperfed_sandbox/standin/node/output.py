"""Keeps the output of a member's containers in memory, until their pods are deleted."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from itertools import islice

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import annotations, status_of

OUTPUT = "sandbox.hyperfed.io/output"
OUTPUT_TIMES = "sandbox.hyperfed.io/output-times"

_MOST_BYTES = 10 << 20
"""The most output kept for one run, as with a kubelet's default log rotation."""
_LONGEST_LINE = 1 << 20
_BATCH = 500

Line = tuple[int, bytes]
"""Nanoseconds since the epoch, and the text without its newline."""


class Output:
    """The output of one run of one container."""

    def __init__(self) -> None:
        self.closed = False
        self._lines: deque[Line] = deque()
        self._dropped = self._size = self._stamp = 0
        self._partial = b""
        self._changed = asyncio.Event()

    def write(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            lines, self._partial = [*lines, self._partial], b""
        self._stamp = max(self._stamp, time.time_ns())
        for line in lines:
            self._stamp += 1
            self._lines.append((self._stamp, line))
            self._size += len(line) + 40
        while self._size > _MOST_BYTES:
            self._size -= len(self._lines.popleft()[1]) + 40
            self._dropped += 1
        self._changed.set()
        self._changed = asyncio.Event()

    def close(self) -> None:
        self.write(b"\n" if self._partial else b"")
        self.closed = True

    async def read(self, tail: int | None, follow: bool) -> AsyncIterator[list[Line]]:
        end = self._dropped + len(self._lines)
        position = 0 if tail is None else end - tail
        while follow or position < end:
            start = max(position - self._dropped, 0)
            if batch := list(islice(self._lines, start, start + _BATCH)):
                position = self._dropped + start + len(batch)
                yield batch
            elif self.closed or not follow:
                return
            else:
                await self._changed.wait()


class Outputs:
    """The outputs of one member. A real command must finish writing before its end is reported."""

    def __init__(self, is_real: Callable[[Json], bool] = lambda _: False) -> None:
        self._is_real = is_real
        self._runs: dict[str, dict[tuple[str, int], Output]] = {}

    def of(self, pod: Json, container: str, restarts: int) -> Output:
        runs = self._runs.setdefault(pod["metadata"]["uid"], {})
        if stale := runs.pop((container, restarts - 2), None):
            stale.close()
        return runs.setdefault((container, restarts), Output())

    def pod_changed(self, old: Json | None, new: Json | None) -> None:
        if old and not (new and new["metadata"]["uid"] == old["metadata"]["uid"]):
            for output in self._runs.pop(old["metadata"]["uid"], {}).values():
                output.close()
            old = None
        if not new:
            return
        simulated = not self._is_real(new)
        before = container_statuses(old) if old else {}
        for name, status in container_statuses(new).items():
            restarts, earlier = status.get("restartCount", 0), before.get(name)
            if earlier and (past := earlier.get("restartCount", 0)) != restarts:
                self._end(self.of(new, name, past), status, simulated)
                earlier = None
            output = self.of(new, name, restarts)
            if simulated and not output.closed:
                _pretend(output, name, old if earlier else None, new)
            if "running" not in status.get("state", {}):
                self._end(output, status, simulated)

    def _end(self, output: Output, status: Json, simulated: bool) -> None:
        exits = (status.get(part, {}).get("terminated") for part in ("state", "lastState"))
        if (last := next(filter(None, exits), None)) and not output.closed:
            if simulated:
                output.write(f"{status['name']} exited with code {last['exitCode']}\n".encode())
            output.close()


def container_statuses(pod: Json) -> dict[str, Json]:
    fields = ("initContainerStatuses", "containerStatuses")
    return {status["name"]: status for field in fields for status in status_of(pod).get(field, ())}


def _pretend(output: Output, container: str, old: Json | None, new: Json) -> None:
    if not old:
        output.write(f"{container} started (simulated)\n".encode())
    text, times = annotations(new).get(OUTPUT), annotations(new).get(OUTPUT_TIMES, "1")
    if text and not (old and annotations(old).get(OUTPUT) == text):
        data = text.removesuffix("\n").encode() + b"\n"
        count = int(times[:12]) if times.isdecimal() else 1
        output.write(data * min(count, _MOST_BYTES // len(data)))
