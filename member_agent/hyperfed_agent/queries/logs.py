"""Answers log queries by reading the logs of an attempt's pods from the member's API server."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from hyperfed.errors import UnavailableError
from hyperfed.kube import KubeClient, KubeError
from hyperfed.logs.lines import Lines
from hyperfed.shortening import shortened
from hyperfed.v1.inquiry_pb2 import Answer, LogsAnswer, LogsQuestion
from hyperfed.v1.logs_pb2 import LogChoice, LogLines
from hyperfed_agent.core.core import AttemptView, Core
from hyperfed_agent.core.model import Attempt, Container, Pod
from hyperfed_agent.core.resources import POD
from hyperfed_agent.paths import path_of

BYTES_PER_SECOND = 4 << 20
"""The limit for all readers together, since reports share the connection and the CPU."""
MOST_FOLLOWED = 256
_LOOK_SECONDS = 0.1
_REOPEN_SECONDS = 1
_QUIET_SECONDS = 2
"""How long to follow a silent pod that outlives its job, such as a parameter server."""
_STOPPING_SECONDS = 30


def log_path(namespace: str, pod: str) -> str:
    return f"{path_of(POD.at(namespace, pod))}/log"


def heading(pod: Pod, container: str) -> LogLines:
    source = f"{pod.instance}/{container}"
    return LogLines(pod=pod.name, task=pod.task, container=container, source=source)


def in_order(pods: Iterable[Pod]) -> list[Pod]:
    """By length first, so that worker-10 comes after worker-9."""
    return sorted(pods, key=lambda pod: (pod.task, len(pod.name), pod.name))


class LogAnswers:
    def __init__(self, core: Core, client: KubeClient) -> None:
        self._core, self._client = core, client
        self._free_at = 0.0

    async def answer(self, question: LogsQuestion) -> AsyncGenerator[Answer]:
        if not self._core.synced:
            raise UnavailableError("it has yet to read its cluster")
        reading = _Reading(self._core, self._client, Attempt.of(question.id), question.choice)
        async with aclosing(
            reading.follow() if question.choice.follow else reading.once()
        ) as parts:
            async for part in parts:
                now = time.monotonic()
                start = max(self._free_at, now)
                self._free_at = start + part.ByteSize() / BYTES_PER_SECOND
                await asyncio.sleep(start - now)
                yield Answer(logs=part)


@dataclass(slots=True)
class _Source:
    heading: LogLines
    lines: Lines
    tail: int | None
    read_as: Container | None = None
    """The container's state at the start of the last read that finished."""
    not_before: float = 0.0
    task: asyncio.Task[None] | None = None
    opening: bool = False
    trouble: str = ""

    @property
    def busy(self) -> bool:
        return bool(self.task and not self.task.done())

    def part(self, text: bytes) -> LogsAnswer:
        part = LogsAnswer(lines=self.heading)
        part.lines.text, part.lines.position = text, self.lines.position
        return part

    def gap(self) -> LogsAnswer:
        return LogsAnswer(gap=f"can't read the log of pod {self.heading.pod}: {self.trouble}")


class _Reading:
    def __init__(self, core: Core, client: KubeClient, attempt: Attempt, choice: LogChoice) -> None:
        self._core, self._client, self._attempt, self._choice = core, client, attempt, choice
        self._sources: dict[str, _Source] = {}
        self._parts: asyncio.Queue[LogsAnswer] = asyncio.Queue(1)
        self._first = True
        self._fitting = 0
        self._said: set[str] = set()

    async def once(self) -> AsyncGenerator[LogsAnswer]:
        seen = self._core.view_of(self._attempt)
        chosen = self._choose(seen)
        for notices in self._notices(seen, chosen):
            yield notices
        if waiting := [pod.name for pod, container in chosen if not container.began]:
            yield LogsAnswer(note=f"yet to start: {_some(waiting)}")
        for pod, container in chosen:
            if container.began:
                source = self._source(pod, container)
                async with aclosing(self._read(seen.namespace, source, container)) as parts:
                    async for part in parts:
                        yield part
                if source.trouble:
                    yield source.gap()

    async def follow(self) -> AsyncGenerator[LogsAnswer]:
        active_at = time.monotonic()
        try:
            while True:
                seen = self._core.view_of(self._attempt)
                chosen = self._choose(seen)
                notices = list(self._notices(seen, chosen))
                notices += self._start_reads(seen, chosen)
                for part in notices:
                    yield part
                sources = self._sources.values()
                if not (seen.ended or seen.removed) or any(s.opening for s in sources):
                    active_at = time.monotonic()
                elif self._parts.empty():
                    patience = _QUIET_SECONDS if seen.ended else _STOPPING_SECONDS
                    # The watch of pods may be behind that of jobs.
                    unfinished = any(c.running or not c.began for _, c in chosen)
                    awaited = any(s.busy for s in sources) or (unfinished and not seen.removed)
                    if not awaited or time.monotonic() - active_at > patience:
                        break
                look_at = time.monotonic() + _LOOK_SECONDS + len(seen.pods) / 2000
                while next_part := await self._next(look_at):
                    yield next_part
                    active_at = time.monotonic()
            for source in self._sources.values():
                if source.trouble:
                    yield source.gap()
        finally:
            tasks = [source.task for source in self._sources.values() if source.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _next(self, deadline: float) -> LogsAnswer | None:
        if (left := deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    return await self._parts.get()
        return None

    def _choose(self, seen: AttemptView) -> list[tuple[Pod, Container]]:
        choice = self._choice
        return [
            (pod, container)
            for pod in in_order(seen.pods)
            if choice.task in ("", pod.task) and choice.pod in ("", pod.name)
            for container in pod.containers
            if container.name == choice.container
            or (not choice.container and (choice.all_containers or container.default))
        ]

    def _notices(
        self, seen: AttemptView, chosen: list[tuple[Pod, Container]]
    ) -> Iterator[LogsAnswer]:
        if len(chosen) > self._fitting:
            self._fitting = len(chosen)
            yield LogsAnswer(fitting=len(chosen))
        elif seen.pods and not self._fitting and self._is_new("misfit"):
            names = _some(sorted(pod.name for pod in seen.pods))
            containers = _some(sorted({c.name for pod in seen.pods for c in pod.containers}))
            yield LogsAnswer(misfit=f"pods {names} with containers {containers}")

    def _is_new(self, remark: str) -> bool:
        new = remark not in self._said
        self._said.add(remark)
        return new

    def _source(self, pod: Pod, container: Container) -> _Source:
        key = f"{pod.instance}/{container.name}"
        if key not in self._sources:
            choice = self._choice
            tail = choice.tail if self._first and choice.HasField("tail") else None
            lines = Lines(choice.positions.get(key, ""))
            self._sources[key] = _Source(heading(pod, container.name), lines, tail)
        return self._sources[key]

    def _start_reads(
        self, seen: AttemptView, chosen: list[tuple[Pod, Container]]
    ) -> Iterator[LogsAnswer]:
        free_slots = MOST_FOLLOWED - sum(source.busy for source in self._sources.values())
        for pod, container in chosen:
            if not container.began or (source := self._source(pod, container)).busy:
                continue
            if source.trouble and self._is_new(source.trouble):
                yield LogsAnswer(note=source.gap().gap)
            # A stream may end while its container runs, as when its kubelet restarts.
            again = (container.running or source.trouble) and not (seen.ended or seen.removed)
            if source.read_as == container and not (again and time.monotonic() > source.not_before):
                continue
            if free_slots > 0:
                free_slots, source.opening = free_slots - 1, True
                source.task = asyncio.create_task(self._pump(seen.namespace, source, container))
            elif self._is_new("full"):
                yield LogsAnswer(
                    note=f"following {MOST_FOLLOWED} containers; the others come later"
                )
        self._first = False

    async def _pump(self, namespace: str, source: _Source, container: Container) -> None:
        async with aclosing(self._read(namespace, source, container)) as parts:
            async for part in parts:
                await self._parts.put(part)
        source.read_as, source.not_before = container, time.monotonic() + _REOPEN_SECONDS

    async def _read(
        self, namespace: str, source: _Source, container: Container
    ) -> AsyncGenerator[LogsAnswer]:
        path, lines = log_path(namespace, source.heading.pod), source.lines
        params = {"container": container.name, "timestamps": "true"}
        source.trouble = ""
        try:
            if source.tail == 0 and not lines.position:
                # Without the time of its last line, it couldn't be resumed.
                lines.feed(await self._client.tail(path, params | {"tailLines": "1"}))
                lines.finish()
                lines.skip_present_time()
                source.tail = None
                yield source.part(b"")
            lines.rewind()
            async with self._client.stream(path, params | self._range(source)) as chunks:
                source.opening = False
                async for chunk in chunks:
                    if text := lines.feed(chunk):
                        yield source.part(text)
            if text := lines.finish():
                yield source.part(text)
        except KubeError as error:
            # The pod has gone, or the container has no run to show.
            if error.status not in (400, 404):
                source.trouble = shortened(error.message)
        finally:
            source.opening = False

    def _range(self, source: _Source) -> dict[str, str]:
        params = {"follow": "true"} if self._choice.follow else {}
        if source.lines.since:
            return params | {"sinceTime": source.lines.since}
        if source.tail is not None:
            params["tailLines"] = str(source.tail)
        if self._choice.since_seconds:
            params["sinceSeconds"] = str(self._choice.since_seconds)
        return params


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
