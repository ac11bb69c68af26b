"""Times jobs along a route: one after another, and in a burst."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from benchmarks.figures import cpu_seconds
from benchmarks.speed.rig import CLUSTERS
from benchmarks.speed.routes import Direct, Job

CLIENTS = 16
IN_TURN = 50
_WARM_UP = 30
_PATIENCE_SECONDS = 300

Act = Callable[[Job], Awaitable[None]]
SeenAt = Mapping[str, asyncio.Future[float]]
"""When a watch first showed each child."""


@dataclass(frozen=True, slots=True)
class Burst:
    rate: float
    cpu_ms: dict[str, float]
    """For each job, by role, until the hub has written all that follows from the burst."""


@dataclass(frozen=True, slots=True)
class Results:
    submit_ms: list[float]
    status_ms: list[float]
    submissions: Burst
    status_changes: Burst


def _jobs(prefix: str, count: int) -> list[Job]:
    return [Job(f"{prefix}-{n}", CLUSTERS[n % len(CLUSTERS)]) for n in range(count)]


def gpus_needed(burst: int) -> int:
    """In each member."""
    return 2 * ((_WARM_UP + IN_TURN + burst) // len(CLUSTERS) + 3)


@asynccontextmanager
async def _watching(
    streams: Sequence[AsyncGenerator[str]], jobs: Sequence[Job]
) -> AsyncIterator[SeenAt]:
    seen = {job.child: asyncio.Future[float]() for job in jobs}

    async def read(stream: AsyncGenerator[str]) -> None:
        async with aclosing(stream):
            async for name in stream:
                if name in seen and not seen[name].done():
                    seen[name].set_result(time.perf_counter())

    async with asyncio.timeout(_PATIENCE_SECONDS), asyncio.TaskGroup() as tasks:
        readers = [tasks.create_task(read(stream)) for stream in streams]
        yield seen
        for reader in readers:
            reader.cancel()


async def _in_turn(act: Act, jobs: Sequence[Job], seen: SeenAt) -> list[float]:
    waits = []
    for job in jobs:
        began = time.perf_counter()
        await act(job)
        waits.append((await seen[job.child] - began) * 1000)
    return waits


async def _at_once(act: Act, jobs: Sequence[Job], seen: SeenAt) -> float:
    """Jobs a second, from the first request until a watch shows the last job."""
    left, began = iter(jobs), time.perf_counter()

    async def client() -> None:
        for job in left:
            await act(job)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return len(jobs) / (max([await seen[job.child] for job in jobs]) - began)


async def measure(route: Direct, size: int, pids: Mapping[str, Sequence[int]]) -> Results:
    roles = {**pids, "client": [os.getpid()]}
    steps = (route.submit, route.arrivals), (route.set_running, route.starts)
    warm, single, many = _jobs("warm", _WARM_UP), _jobs("single", IN_TURN), _jobs("burst", size)
    waits, bursts = [], []
    for act, watch in steps:
        async with _watching(await watch(), warm + single) as seen:
            # Connections open, and code loads, on first use.
            await _at_once(act, warm, seen)
            await route.settle()
            waits.append(await _in_turn(act, single, seen))
    for act, watch in steps:
        async with _watching(await watch(), many) as seen:
            await route.settle()
            before = {role: cpu_seconds(*ids) for role, ids in roles.items()}
            rate = await _at_once(act, many, seen)
            await route.settle()
            used = {role: cpu_seconds(*ids) - before[role] for role, ids in roles.items()}
        bursts.append(Burst(rate, {role: 1000 * spent / size for role, spent in used.items()}))
    return Results(waits[0], waits[1], bursts[0], bursts[1])
