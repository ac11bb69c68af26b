"""Limits how many bundles a hub process transfers at once, and gives each transfer a thread."""

import asyncio
import errno
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from hyperfed.errors import RateLimitedError, UnavailableError
from hyperfed_services.store.etcd import StoreFullError

T = TypeVar("T")

DISK_FULL = "the hub's disk for bundles is full; its operator must free space or add some"
_RETRY_SECONDS = 0.5


class Slots:
    def __init__(self, what: str, *, total: int, each: int) -> None:
        self._what, self._total, self._each = what, total, each
        self._taken = Counter[str]()

    def check(self, holder: str) -> None:
        """Raises RateLimitedError if no slot is free. `holder` is like "namespace vision"."""
        if self._taken[holder] >= self._each:
            raise RateLimitedError(f"{holder} has {self._each} {self._what} going", _RETRY_SECONDS)
        if self._taken.total() >= self._total:
            raise RateLimitedError(f"the hub has {self._total} {self._what} going", _RETRY_SECONDS)

    @contextmanager
    def take(self, holder: str) -> Iterator[None]:
        self.check(holder)
        self._taken[holder] += 1
        try:
            yield
        finally:
            self._taken -= Counter([holder])


class Threads:
    """Runs blocking work apart from asyncio's own threads, which a slow store would use up.

    With a single thread, work runs in order, also after a caller was cancelled.
    """

    def __init__(self, count: int = 1) -> None:
        self._pool = ThreadPoolExecutor(count, "bundles")

    async def run(self, work: Callable[..., T], *args: object) -> T:
        try:
            return await asyncio.wrap_future(self._pool.submit(work, *args))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFullError(DISK_FULL) from None
            raise UnavailableError(f"its bundle store failed: {error.strerror}") from error

    def close(self, last: Callable[[], object] | None = None) -> None:
        """Doesn't wait. `last` runs after the work that has begun."""
        if last:
            self._pool.submit(last)
        self._pool.shutdown(wait=False)
