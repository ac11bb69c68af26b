"""Runs scheduling decisions in a thread, so that they hold up no call, stream or lease.

The controller's state has one owner at a time, and so needs no locks. It belongs to the event loop
while the thread is idle, and to the thread while it works. Changes that arrive meanwhile wait in an
inbox, and are applied in order before anything else may use the state.
"""

import asyncio
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from hyperfed.errors import UnavailableError
from hyperfed_hub.scheduler.budgets import Pacer
from hyperfed_services.runtime.clock import Clock, yield_to_loop
from hyperfed_services.store.leadership import DeposedError

log = logging.getLogger(__name__)
T = TypeVar("T")

SLICE_SECONDS = 0.1
HUNG_SECONDS = 20
"""Work that shows no progress for this long ends the controller's term."""
BLOCK_SECONDS = 0.04
"""The loop waits this long in place. Ordinary decisions end sooner, even in a burst, and so avoid
the CPU cost of two threads that take turns at the GIL."""
_BRIEF_BLOCK_PART = 1 / 8
"""After a decision that took longer, the next is likely to as well, and gets only this part."""
_MANY_SLICES = 100
_DRAIN_SECONDS = 0.002
"""A call takes dozens of rounds of the loop, and may wait this long in each."""
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()
_QUICK_SWITCH_SECONDS = 0.0002
"""The loop gives up the GIL at every system call, and a call takes hundreds of those. With
Python's usual 5 ms for getting it back, a busy thread would slow each call to half a second."""


class DecisionThread:
    """All methods are for the event loop. Only the `pacer` is for the thread."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._thread: threading.Thread | None = None
        self._working = self._closed = self._damaged = False
        self._inbox = deque[Callable[[], object]]()
        self._for_readers, self._for_jobs = asyncio.Event(), asyncio.Event()
        self._urgent_waiters = 0
        self._urgent_change = False
        self._deadline = 0.0
        self._progress = 0
        self._last_was_long = self._long_change = False
        self.pacer = self.pacer_with(())

    def pacer_with(self, superseded: Container[str]) -> Pacer:
        return _Pacer(self, superseded)

    @property
    def is_idle(self) -> bool:
        """Whether the state is up to date, and the loop may use it."""
        return not (self._working or self._inbox)

    @property
    def has_backlog(self) -> bool:
        """Whether a change is being applied that takes longer than any reader would wait."""
        return self._long_change and bool(self._inbox)

    def apply(self, change: Callable[[], object], *, urgent: bool = False) -> None:
        """Change the state now, or else before the next decision."""
        if self.is_idle:
            change()
            return
        self._inbox.append(change)
        self._urgent_change |= urgent
        if not self._working:
            self._drain()

    def apply_in_slices(self, changes: Iterable[Callable[[], object]]) -> None:
        """Like `apply`, for the parts of an urgent change that is too long to make at once."""
        before = len(self._inbox)
        self._inbox.extend(changes)
        self._long_change |= len(self._inbox) - before > _MANY_SLICES
        self._urgent_change = True
        self._for_readers.clear()
        self._for_jobs.clear()
        self._drain()

    async def until_readable(self, *, urgent: bool = False) -> None:
        """Wait until the loop may use the state. It may do so until its next `await`."""
        await self._until_idle(self._for_readers, urgent)

    async def until_free(self) -> None:
        """Wait for a turn to call `run`, which must follow with no `await` in between."""
        await self._until_idle(self._for_jobs, True)

    async def _until_idle(self, event: asyncio.Event, urgent: bool) -> None:
        self._urgent_waiters += urgent
        try:
            while not (self.is_idle or self._closed):
                await event.wait()
        finally:
            self._urgent_waiters -= urgent
        if self._closed:
            raise UnavailableError("this hub no longer leads")

    async def run(self, work: Callable[[], T]) -> T:
        """If the caller is cancelled, the work goes on and keeps the state until it ends."""
        assert self.is_idle
        if not self._thread:
            # A daemon, since a hung decision must not keep the process from exiting.
            self._thread = threading.Thread(target=self._serve, name="decisions", daemon=True)
            self._thread.start()
        self._deadline, self._urgent_change = self._clock.monotonic() + SLICE_SECONDS, False
        patience = BLOCK_SECONDS * (_BRIEF_BLOCK_PART if self._last_was_long else 1)
        self._jobs.put((work, future := Future[T]()))
        with suppress(TimeoutError):
            future.exception(patience)
        if future.done():
            return future.result()
        self._working = True
        self._for_readers.clear()
        self._for_jobs.clear()
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        (ended := asyncio.wrap_future(future)).add_done_callback(self._take_back)
        return await asyncio.shield(ended)

    async def run_steps(self, steps: Iterator[T], results: list[T]) -> None:
        """Exhaust `steps` in slices, with others' turns in between. `results` grows as it goes."""

        def one_slice() -> bool:
            for result in steps:
                results.append(result)
                if self.pacer.time_is_up():
                    return True
            return False

        while True:
            await self.until_free()
            if not await self.run(one_slice):
                return
            await yield_to_loop()

    def _serve(self) -> None:
        while job := self._jobs.get():
            (work, future), began = job, time.thread_time()
            try:
                result = work()
                self._last_was_long = time.thread_time() - began > BLOCK_SECONDS
                future.set_result(result)
                del result
            except Exception as error:
                future.set_exception(error)
            del job, work, future

    def _take_back(self, _: object) -> None:
        sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
        self._working = False
        self._progress += 1
        self._drain()

    def _drain(self) -> None:
        """Apply the inbox in slices. Each arrival meanwhile adds a slice, so it always empties."""
        if self._working:
            return
        deadline = time.thread_time() + _DRAIN_SECONDS
        while self._inbox:
            try:
                self._inbox.popleft()()
            except Exception:
                log.exception("a change couldn't be applied")
                self._damaged = True
            if self._inbox and time.thread_time() > deadline:
                asyncio.get_running_loop().call_soon(self._drain)  # noqa: TID251
                return
        self._long_change = False
        self._for_readers.set()
        self._for_jobs.set()

    async def watch(self) -> None:
        """End the term, and with it the renewal of the lease, if decisions stop making progress."""
        seen, still = self._progress, 0
        while still < HUNG_SECONDS:
            # It counts its own rounds, since time in which the process was frozen proves nothing.
            await self._clock.sleep(1)
            if self._damaged:
                raise DeposedError("its state has missed a change")
            still = still + 1 if self._working and self._progress == seen else 0
            seen = self._progress
        log.error("a decision has made no progress for %d s; giving up the lead", HUNG_SECONDS)
        raise DeposedError("a decision hangs")

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._for_readers.set()
        self._for_jobs.set()


class _Pacer(Pacer):
    """It reads only single values that the loop sets. Being asked counts as progress."""

    def __init__(self, owner: DecisionThread, superseded: Container[str]) -> None:
        self._owner, self._superseded = owner, superseded

    def time_is_up(self) -> bool:
        owner = self._owner
        owner._progress += 1
        return owner._closed or owner._clock.monotonic() > owner._deadline

    def others_wait(self) -> bool:
        return self._owner._urgent_change or self._owner._urgent_waiters > 0

    def is_superseded(self, uid: str) -> bool:
        self._owner._progress += 1
        return self._owner._closed or uid in self._superseded
