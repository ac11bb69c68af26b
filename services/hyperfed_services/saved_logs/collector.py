"""Deletes the saved logs of jobs that are gone, and those that are over a limit."""

import logging

from hyperfed.errors import UnavailableError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.saved_logs.entries import ARRAY_BYTES, JOB_BYTES, Usage, evicted
from hyperfed_services.saved_logs.store import LogStore
from hyperfed_services.store.etcd import StoreFullError
from hyperfed_services.store.listers import Listers

log = logging.getLogger(__name__)

GRACE_SECONDS = 600
"""A hub that was started on an empty etcd by mistake deletes nothing for this long."""
_SWEEP_SECONDS = 60
_REST = 50
"""Listing many files takes a while, so the next sweep waits this many times as long."""


class LogCollector:
    def __init__(self, store: LogStore, listers: Listers, limit: int, clock: Clock) -> None:
        self._store, self._listers, self._limit, self._clock = store, listers, limit, clock
        self._unowned: dict[str, float] = {}
        """Since when each folder has been seen without its job."""
        self._rest = 0.0

    async def run(self) -> None:
        while True:
            await self._clock.sleep(max(self._rest, _SWEEP_SECONDS))
            try:
                await self.sweep()
            except (UnavailableError, StoreFullError) as error:
                log.warning("can't look after the saved logs: %s", error)

    async def sweep(self) -> None:
        store, began = self._store, self._clock.monotonic()
        found = await store.usage()
        now = self._clock.monotonic()
        self._rest = _REST * (now - began)
        usages, unowned = [], {}
        for owner, (size, end) in found.items():
            limit = ARRAY_BYTES if owner in self._listers.arrays else JOB_BYTES
            if namespace := store.owners.namespace_of(owner):
                trimmed = await store.trim(owner) if size > limit else 0
                usages.append(Usage(end, owner, namespace, size - trimmed))
            else:
                unowned[owner] = self._unowned.get(owner, now)
        self._unowned = unowned
        crowded = sum(size for size, _ in found.values()) > self._limit
        due = [owner for owner, since in unowned.items() if crowded or now - since >= GRACE_SECONDS]
        for owner in (*due, *evicted(usages, self._limit)):
            await store.delete(owner)
