"""Batches writes and messages under load, since each costs far more than what it carries."""

import asyncio
import time
from weakref import WeakKeyDictionary

from hyperfed_services.runtime.clock import Clock, Timer, yield_to_loop

_BURST_RECORDS = 2
_PAUSE_SECONDS = 0.04
_HEARTBEATS_PER_SECOND = 60
_LONGEST_HEARTBEAT_PAUSE = 30
_WORK_SECONDS = 0.03
_GAP_SECONDS = 0.002
_MOST_GAPS = 25


def pause_after(records: int) -> float:
    """How long to collect changes after a write. A lone change is never held up."""
    return _PAUSE_SECONDS if records >= _BURST_RECORDS else 0


def heartbeat_pause(clusters: int) -> float:
    """Each heartbeat costs the hub most of a millisecond, so a large fleet sends fewer."""
    return min(clusters / _HEARTBEATS_PER_SECOND, _LONGEST_HEARTBEAT_PAUSE)


class Wake(asyncio.Event):
    """An event that can also be set after a delay, so that routine changes share a wake-up."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._timer: Timer | None = None

    def set_within(self, seconds: float) -> None:
        try:
            if not (self._timer or self.is_set()):
                self._timer = self._clock.call_later(seconds, self.set)
        except RuntimeError:  # Without an event loop there are no timers.
            self.set()

    def clear(self) -> None:
        super().clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _Turns:
    def __init__(self) -> None:
        self.lock, self.rested = asyncio.Lock(), 0.0


_TURNS = WeakKeyDictionary[asyncio.AbstractEventLoop, _Turns]()


async def give_way(clock: Clock) -> None:
    """Lets calls and streams run first. Await it before each piece of a long task.

    gRPC takes one new call in each round of the event loop, and a call needs dozens of rounds. With
    a piece of work in every round, a fleet's agents would give up faster than they are answered.
    """
    turns = _TURNS.setdefault(asyncio.get_running_loop(), _Turns())  # noqa: TID251
    async with turns.lock:
        await yield_to_loop()
        if clock.monotonic() - turns.rested < _WORK_SECONDS:
            return
        for _ in range(_MOST_GAPS):
            used = time.thread_time()
            await clock.sleep(_GAP_SECONDS)
            if time.thread_time() - used < _GAP_SECONDS / 4:
                break
        turns.rested = clock.monotonic()
