"""Provides a Clock for the services whose time passes only when a test says so."""

import asyncio
import heapq
import itertools
import math
from contextlib import asynccontextmanager

_MOST_ROUNDS = 100_000


class _Timer:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class VirtualClock:
    """It works in any asyncio loop. `advance` doesn't wait for sockets or threads."""

    def __init__(self, start=1_900_000_000.0):
        self._start, self._elapsed = start, 0.0
        self._timers, self._order = [], itertools.count()

    def now(self):
        return self._start + self._elapsed

    def monotonic(self):
        # Like the system's, it is far from 0, which some code uses for "long ago".
        return 1024 + self._elapsed

    def call_later(self, seconds, callback):
        timer = _Timer(callback)
        if seconds <= 0:
            return asyncio.get_running_loop().call_soon(callback)
        # At least a microsecond, or a wait for less than a float's step would never end.
        due = self._elapsed + max(seconds, 1e-6)
        heapq.heappush(self._timers, (due, next(self._order), timer))
        return timer

    async def sleep(self, seconds):
        over = asyncio.Event()
        timer = self.call_later(seconds, over.set)
        try:
            await over.wait()
        finally:
            timer.cancel()

    @asynccontextmanager
    async def timeout(self, seconds):
        async with asyncio.timeout(None) as scope:
            limit = math.inf if seconds is None else seconds
            timer = self.call_later(limit, lambda: scope.expired() or scope.reschedule(0))
            try:
                yield scope
            finally:
                timer.cancel()

    async def advance(self, seconds):
        """Fires the timers in order, and after each lets the tasks run until they all wait."""
        end = self._elapsed + seconds
        await settle()
        while self._timers and self._timers[0][0] <= end:
            self._elapsed, _, timer = heapq.heappop(self._timers)
            if timer.callback:
                timer.callback()
                await settle()
        self._elapsed = end


async def settle():
    """Returns once no other task can run."""
    loop = asyncio.get_running_loop()
    for _ in range(_MOST_ROUNDS):
        await asyncio.sleep(0)
        if not loop._ready:  # asyncio has no public way to ask.
            return
    raise AssertionError("a task is busy without ever waiting")
