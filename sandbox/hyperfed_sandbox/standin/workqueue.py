"""Runs a reconciler for each key that needs it: keys in parallel, each one in order."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from hyperfed_sandbox.standin.objects import Key

log = logging.getLogger(__name__)


class WorkQueue:
    """`reconcile` returns the time at which it wants the key again, which may be infinity."""

    def __init__(self, reconcile: Callable[[Key], Awaitable[float]], pause: float = 0) -> None:
        self._reconcile = reconcile
        self._pause = pause
        self._dirty: set[Key] = set()
        self._workers: dict[Key, asyncio.Task[None]] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def add(self, key: Key) -> None:
        self._dirty.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._workers:
            self._workers[key] = asyncio.create_task(self._work(key))

    async def settle(self, key: Key, seconds: float) -> None:
        """Wait until the work on the key is done, but for no longer than `seconds`."""
        if worker := self._workers.get(key):
            await asyncio.wait([worker], timeout=seconds)

    async def _work(self, key: Key) -> None:
        wake_at = math.inf
        while key in self._dirty:
            # Changes come in bursts, and one decision can serve a whole burst.
            await asyncio.sleep(self._pause)
            self._dirty.discard(key)
            try:
                wake_at = await self._reconcile(key)
            except Exception:
                # One malformed object must not stop the simulation of all others.
                log.exception("can't reconcile %s", "/".join(key))
                wake_at = time.time() + 10
        del self._workers[key]
        if wake_at != math.inf:
            delay = wake_at - time.time()
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
