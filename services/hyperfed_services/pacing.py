"""Makes a leader's writes fewer and fuller in a burst, since each costs far more than its keys."""

import asyncio

_BURST_RECORDS = 2
_PAUSE_SECONDS = 0.04


def pause_after(records: int) -> float:
    """How long to collect changes after a write. A lone change is never held up."""
    return _PAUSE_SECONDS if records >= _BURST_RECORDS else 0


class Wake(asyncio.Event):
    """What can wait sets it late, and so rides along with whatever comes meanwhile."""

    _timer: asyncio.TimerHandle | None = None

    def set_within(self, seconds: float) -> None:
        try:
            if not (self._timer or self.is_set()):
                self._timer = asyncio.get_running_loop().call_later(seconds, self.set)
        except RuntimeError:  # Without an event loop there is no later.
            self.set()

    def clear(self) -> None:
        super().clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
