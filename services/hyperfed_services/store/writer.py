"""Writes to the store. Whoever has only the listers or the watch cache can't.

Every write of an object or a token passes the audit hook here, so the audit log misses none.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.batches import Batches
from hyperfed_services.store.etcd import Etcd, Result, Txn
from hyperfed_services.store.watch_cache import WatchCache

AuditHook = Callable[[Txn, Awaitable[Any]], Awaitable[Any]]
"""Awaits a write, which begins only then, and returns its result."""


class StoreWriter:
    def __init__(self, etcd: Etcd, cache: WatchCache, clock: Clock) -> None:
        self.etcd, self.cache, self.listers = etcd, cache, cache.listers
        self.audit_hook: AuditHook = lambda _, write: write
        self.batches = Batches(etcd, cache, self.audited, clock)
        """For writes of more objects than one transaction holds."""

    async def audited(self, txn: Txn, write: Awaitable[Any]) -> Any:
        """Awaits `write`, which carries out `txn` by other means than `commit`."""
        return await self.audit_hook(txn, write)

    async def commit(self, txn: Txn) -> Result:
        """On return the listers show the writes or, as a rule, whatever made them fail."""
        with self.cache.awaiting(txn):
            result: Result = await self.audit_hook(txn, self.batches.outside(txn))
            puts = any(value is not None for value in txn.writes.values())
            # Deleting what isn't there makes no revision to wait for.
            if not result.done or puts or any(map(self.listers.revision_of, txn.writes)):
                await self.cache.reach(result.revision)
        return result
