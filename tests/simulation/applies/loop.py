"""Runs an event loop in virtual time: instead of waiting for its next timer, it jumps there."""

import asyncio
import selectors

from hyperfed_services.runtime.clock import SystemClock


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class _LoopClock(SystemClock):
    def monotonic(self):
        return asyncio.get_running_loop().time()


CLOCK = _LoopClock()
