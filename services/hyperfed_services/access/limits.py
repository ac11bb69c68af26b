"""Limits each client's rate of calls with a token bucket."""

from hyperfed_services.runtime.clock import Clock

_BURST_SECONDS = 2
_MOST_IDLE = 4096


class Limiter:
    """Allows `rate` events a second for each key, and two seconds' worth at once. 0 allows all."""

    def __init__(self, rate: float, clock: Clock) -> None:
        self._clock = clock
        self.rate = rate
        self._full_at: dict[str, float] = {}
        self._sweep_at = _MOST_IDLE

    def delay(self, key: str = "") -> float:
        """Counts an event and returns 0, or returns the seconds until one is allowed."""
        if not self.rate:
            return 0
        now, cost = self._clock.monotonic(), 1 / self.rate
        owed = max(self._full_at.get(key, now) - now, 0) + cost
        if (excess := owed - max(_BURST_SECONDS, cost)) > 0:
            return excess
        self._full_at[key] = now + owed
        if len(self._full_at) > self._sweep_at:
            self._full_at = {k: at for k, at in self._full_at.items() if at > now}
            self._sweep_at = max(_MOST_IDLE, 2 * len(self._full_at))
        return 0
