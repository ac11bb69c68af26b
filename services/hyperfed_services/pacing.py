"""Makes writes and messages fewer and fuller, since each costs far more than what it carries."""

import asyncio

_BURST_RECORDS = 2
_PAUSE_SECONDS = 0.04
_HEARTBEATS_PER_SECOND = 60
_LONGEST_HEARTBEAT_PAUSE = 30


def pause_after(records: int) -> float:
    """How long to collect changes after a write. A lone change is never held up."""
    return _PAUSE_SECONDS if records >= _BURST_RECORDS else 0


def heartbeat_pause(clusters: int) -> float:
    """Each heartbeat costs the hub most of a millisecond, so a large fleet sends fewer."""
    return min(clusters / _HEARTBEATS_PER_SECOND, _LONGEST_HEARTBEAT_PAUSE)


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
