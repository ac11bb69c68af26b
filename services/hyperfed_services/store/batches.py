"""Writes the batches of `staging.py`, and finishes or clears those whose writer has gone.

There is one batch at a time. While it lasts, no other transaction that writes an object or is
conditional on one goes through, since the object's own key may not say what the object is.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from hyperfed.errors import UnavailableError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Etcd, Result, StoreFullError, Txn
from hyperfed_services.store.staging import (
    COMMITTED,
    DELETION,
    MARKERS,
    OPEN,
    Batch,
    marker_key,
    staged_key,
)
from hyperfed_services.store.watch_cache import WatchCache

log = logging.getLogger(__name__)

_OBJECTS = fmt.key(fmt.OBJECTS, "")
_GUARD = fmt.key(fmt.GUARDS, fmt.OBJECT_WRITES)
_OPEN_SECONDS = 5
_COMMITTED_SECONDS = 1
"""Helping with a committed batch does no harm, so others begin that sooner."""
_LOOK_SECONDS = 0.5
_LOST = Result(False, 0)


class Batches:
    def __init__(
        self,
        etcd: Etcd,
        cache: WatchCache,
        audited: Callable[[Txn, Awaitable[Any]], Awaitable[Any]],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._etcd, self._cache, self._audited = etcd, cache, audited
        self._process = secrets.token_hex(6)
        """What the ids of this process's batches begin with."""
        self._opened = 0
        self._writing: set[str] = set()
        self._progress: dict[str, tuple[int, float]] = {}
        """Each batch's latest revision, and when that was first seen."""
        self._lock = asyncio.Lock()

    async def outside(self, txn: Txn) -> Result:
        """Commit an ordinary transaction. If it concerns objects, it waits for any batch."""
        keys = chain(txn.writes, txn.expect)
        if any(key == _GUARD or key.startswith(_OBJECTS) for key in keys):
            return await self._in_turn(txn)
        return await self._etcd.commit(txn)

    async def _in_turn(self, txn: Txn) -> Result:
        cache, txn = self._cache, replace(txn, quiet=txn.quiet | {MARKERS: 0})
        while True:
            await self.settle()
            result = await self._etcd.commit(txn)
            if not result.done:
                await cache.reach(result.revision)
            if result.done or not cache.staging.batches:
                return result

    @asynccontextmanager
    async def open(self, thinking: float = 0) -> AsyncIterator[str]:
        """Yields the id of a new batch. In the block the cache is current, and no object changes.

        `thinking` is for how many seconds the block may compute without a pause.
        """
        self._opened += 1
        id_ = f"{self._process}-{self._opened}"
        marker = fmt.encode({"patience": _OPEN_SECONDS + thinking})
        self._writing.add(id_)
        try:
            while not (result := await self._in_turn(Txn({marker_key(id_, OPEN): marker}))).done:
                await self._cache.sync()
            await self._cache.reach(result.revision)
            yield id_
        finally:
            self._writing.discard(id_)
            # The outcome stands either way, and `finish_abandoned` does what is left.
            if not ((task := asyncio.current_task()) and task.cancelling()):
                with suppress(UnavailableError, StoreFullError):
                    await self._close(id_)

    async def commit(self, id_: str, txn: Txn) -> Result:
        """Like `StoreWriter.commit`, for any number of objects.

        Conditions other than guards are checked in the cache. So they must be on objects, or on
        keys whose writers are conditional on an object, as those of placements are.
        """
        cache = self._cache
        batch = cache.staging.batches.get(id_)
        if not (batch and batch.opened and cache.listers.shows(txn.expect)):
            return _LOST
        held = {marker_key(id_, OPEN): batch.opened}
        for part in _staged(id_, txn):
            part.expect = held
            if not (await self._write(part)).done:
                return _LOST
        last = Txn({key: v for key, v in txn.writes.items() if not key.startswith(_OBJECTS)})
        last.writes |= {marker_key(id_, OPEN): None, marker_key(id_, COMMITTED): fmt.encode({})}
        last.expect = held | {key: at for key, at in txn.expect.items() if key == _GUARD}
        result: Result = await self._audited(txn, self._etcd.commit(last))
        await cache.reach(result.revision)
        return result

    async def _write(self, txn: Txn) -> Result:
        with self._cache.awaiting(txn):
            result = await self._etcd.commit(txn)
            await self._cache.reach(result.revision)
        return result

    async def finish_abandoned(self) -> None:
        """Finishes or clears batches whose writer has gone. A full etcd has no leader to do it."""
        while True:
            with suppress(UnavailableError, StoreFullError):
                await self.settle()
            await self._clock.sleep(_LOOK_SECONDS)

    async def settle(self) -> None:
        """Wait until there is no batch. Raises StoreFullError if one has no room to finish."""
        cache = self._cache
        while batches := cache.staging.batches:
            now, before = self._clock.monotonic(), self._progress
            self._progress = {
                id_: before[id_] if before.get(id_, (0,))[0] == b.changed else (b.changed, now)
                for id_, b in batches.items()
            }
            left = [id_ for id_, batch in batches.items() if self._is_left(id_, batch, now)]
            for id_ in left:
                await self._close(id_)
            if not left:
                await cache.next_change(_LOOK_SECONDS)

    def _is_left(self, id_: str, batch: Batch, now: float) -> bool:
        if id_.startswith(self._process):
            return id_ not in self._writing
        patience = _COMMITTED_SECONDS if batch.committed else batch.patience
        return now >= self._progress[id_][1] + patience

    async def _close(self, id_: str) -> None:
        """Each step is safe at any time, and beside another hub that takes the same steps."""
        cache, etcd = self._cache, self._etcd
        async with self._lock:
            while batch := cache.staging.batches.get(id_):
                if batch.opened:
                    # If the commit has come first, the cache shows that next.
                    await etcd.delete(marker_key(id_, OPEN))
                elif not batch.committed:
                    log.info("clearing %d objects of a write that was given up", len(batch.values))
                    await etcd.delete(staged_key(id_), prefix=True)
                elif not batch.values:
                    await etcd.delete(marker_key(id_, COMMITTED))
                elif await self._move_some(id_, batch):
                    continue
                await cache.sync()

    async def _move_some(self, id_: str, batch: Batch) -> bool:
        txn = Txn()
        for key, value in batch.values.items():
            staged = staged_key(id_, key)
            if not txn.has_room_for(writes := {key: value.encoded, staged: None}):
                break
            txn.writes |= writes
            txn.expect[staged] = value.revision
            if value.decoded:
                txn.sources[key] = value.decoded
        try:
            return (await self._write(txn)).done
        except StoreFullError:
            # Deletions make room, and may be all that is left to delete.
            key = next((key for key, value in batch.values.items() if not value.encoded), "")
            if not key:
                raise
            if (await self._etcd.get(staged_key(id_, key))).value:
                await self.erase(key)
            return False

    async def erase(self, key: str) -> None:
        """Delete an object without conditions, which is all that a full etcd takes."""
        etcd = self._etcd
        staged = [id_ for id_, b in self._cache.staging.batches.items() if b.committed]
        # In this order, or the value from before the batch would show again.
        await etcd.delete(key)
        for id_ in staged:
            await etcd.delete(staged_key(id_, key))


def _staged(id_: str, txn: Txn) -> Iterator[Txn]:
    part = Txn()
    for key, value in txn.writes.items():
        if not key.startswith(_OBJECTS):
            continue
        staged = staged_key(id_, key)
        writes: Mapping[str, bytes | None] = {staged: DELETION if value is None else value}
        if not part.has_room_for(writes):
            yield part
            part = Txn()
        part.writes |= writes
        if key in txn.sources:
            part.sources[staged] = txn.sources[key]
    if part.writes:
        yield part
