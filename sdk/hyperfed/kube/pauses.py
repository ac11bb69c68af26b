"""Remembers the pauses that an API server has asked for with Retry-After."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_LONGEST_SECONDS = 600


def retry_after(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds to wait, or 0. A proxy may give a date in place of seconds."""
    text = headers.get("Retry-After", "").strip()
    if status != 429 and status < 500:
        return 0
    if text.isascii() and text.isdigit():
        return min(float(text), _LONGEST_SECONDS)
    with suppress(ValueError, OverflowError):
        date = headers.get("Date")
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        return min(max(parsedate_to_datetime(text).timestamp() - now, 0), _LONGEST_SECONDS)
    return 0


class Pauses:
    """Keeps a pause for each method and path, since an API server throttles Leases separately."""

    def __init__(self) -> None:
        self._ends: dict[tuple[str, str], float] = {}
        self._kept = 0

    def begin(self, method: str, path: str, seconds: float) -> None:
        now = time.monotonic()
        if len(self._ends) > 2 * self._kept:
            self._ends = {request: end for request, end in self._ends.items() if end > now}
            self._kept = len(self._ends)
        self._ends[method, path] = now + max(seconds, self.left(method, path))

    def left(self, method: str, path: str) -> float:
        return max(self._ends.get((method, path), 0) - time.monotonic(), 0)
