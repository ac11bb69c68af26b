"""Provides the services' only source of time, so that tests can run them in virtual time.

`services/ruff.toml` bans the direct calls. CPU time is a measurement, and is still read directly.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch. Use it for times that are stored or sent."""

    def monotonic(self) -> float:
        """Seconds that never go back. Use it for durations within this process."""

    async def sleep(self, seconds: float) -> None: ...

    def timeout(self, seconds: float | None) -> AbstractAsyncContextManager[asyncio.Timeout]:
        """Like `asyncio.timeout`. Reschedule the scope only to 0, which interrupts the block."""

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer: ...


class SystemClock:
    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def timeout(self, seconds: float | None) -> asyncio.Timeout:
        return asyncio.timeout(seconds)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)


SYSTEM_CLOCK: Clock = SystemClock()


async def yield_to_loop() -> None:
    """Lets other tasks run once. No time has to pass, so this needs no clock."""
    await asyncio.sleep(0)
