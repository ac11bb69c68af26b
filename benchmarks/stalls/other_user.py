"""Plays a user in another namespace, who reads a job in a loop and submits small ones.

It runs as a process of its own, so that the work of the model members doesn't delay its calls.
"""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks.stalls import inputs
from hyperfed import AsyncClient
from hyperfed.config import ClientConfig

_GET_PAUSE, _JOB_PAUSE, _PATIENCE = 0.05, 0.5, 600


class Delays(NamedTuple):
    """The longest, in seconds."""

    get: float
    apply: float
    placement: float
    """From the start of an apply until a `get` shows the job's cluster."""


class OtherUser:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def delays(self) -> Delays:
        """Since the last call. It waits until a job that is submitted from now on is placed."""
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(b"\n")
        if not (line := await self._process.stdout.readline()):
            raise RuntimeError("a call of the other user failed")
        return Delays(*orjson.loads(line))


@asynccontextmanager
async def other_user(config: Path) -> AsyncIterator[OtherUser]:
    pipe = asyncio.subprocess.PIPE
    command = sys.executable, "-m", __name__, config
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        yield OtherUser(process)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def _read(client: AsyncClient, name: str, seconds: list[float]) -> None:
    while True:
        began = time.monotonic()
        await client.get("vcjob", name)
        seconds.append(time.monotonic() - began)
        await asyncio.sleep(_GET_PAUSE)


async def _place(client: AsyncClient, name: str) -> tuple[float, float]:
    """Returns the seconds until the job is stored, and until it is placed."""
    began = time.monotonic()
    [job] = await client.apply(inputs.small_job(name))
    stored = time.monotonic() - began
    while not any(child.cluster for child in (await client.get(job)).status.children):
        await asyncio.sleep(_GET_PAUSE)
    took = time.monotonic() - began
    await client.delete(job)
    return stored, took


async def _main(config: Path) -> None:
    """Answers each line of its input with its `Delays`, and ends with the input."""
    client = AsyncClient(ClientConfig.load(config), namespace=inputs.OTHER, timeout=_PATIENCE)
    gets, placements, numbers = list[float](), list[tuple[float, float]](), itertools.count()
    async with asyncio.TaskGroup() as tasks:
        readers = [tasks.create_task(_read(client, name, gets)) for name in ("fenced", "waiting")]
        while True:
            line = tasks.create_task(asyncio.to_thread(sys.stdin.readline))
            while not line.done():
                placements.append(await _place(client, f"small-{next(numbers)}"))
                await asyncio.wait([line], timeout=_JOB_PAUSE)
            if not line.result():
                break
            placements.append(await _place(client, f"small-{next(numbers)}"))
            longest = [max(gets, default=0), *map(max, zip(*placements, strict=True))]
            print(orjson.dumps(longest).decode(), flush=True)
            gets.clear()
            placements.clear()
        for reader in readers:
            reader.cancel()


if __name__ == "__main__":
    asyncio.run(_main(Path(sys.argv[1])))
