"""Turns SIGINT and SIGTERM into one KeyboardInterrupt, so that a command cleans up undisturbed."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

INTERRUPTED = 130
_REPEAT_SECONDS = 2
"""`timeout` sends its signal twice, and people press Ctrl-C twice."""


class Interrupts:
    def __init__(self) -> None:
        self._last: float | None = None
        self._ended = False

    def is_new(self) -> bool:
        """Note a signal, and return whether it is more than a repeat of the one before."""
        now = time.monotonic()
        if self._last is not None and now < self._last + _REPEAT_SECONDS:
            return False
        self._last = now
        return True

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle both signals from here to the end of the process. The block is its command."""
        signal.signal(signal.SIGTERM, self._handle)
        # A shell has its background jobs ignore Ctrl-C.
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._handle)
        for number in (signal.SIGINT, signal.SIGTERM):
            # Python drops its handlers as it exits, and a repeat would then change the status.
            atexit.register(signal.signal, number, signal.SIG_IGN)
        try:
            yield
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        finally:
            self._ended = True

    def _handle(self, *_: object) -> None:
        again, loop = self._last is not None, _running_loop()
        if not self.is_new():
            return
        if self._ended or (loop and again):
            os._exit(INTERRUPTED)  # An exception could only end in a traceback here.
        if loop:
            # Raised within a task, it would leave that task's generators half closed.
            loop.call_soon_threadsafe(_interrupt)
        else:
            _interrupt()


interrupts = Interrupts()


def _interrupt() -> None:
    raise KeyboardInterrupt


def _running_loop() -> "AbstractEventLoop | None":
    # Most commands never import asyncio, and the signal may come in the middle of its import.
    with suppress(KeyError, AttributeError, RuntimeError):
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
        return loop
    return None
