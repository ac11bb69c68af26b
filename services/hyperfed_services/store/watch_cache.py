"""Keeps a copy of the store in memory, current through one etcd watch.

It is the hub's equivalent of an informer. It can wait for a revision, but it can't write.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from hyperfed.errors import ExpiredError, UnavailableError
from hyperfed.kinds.template import Template
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.gc import uncollected
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import RETRY_SECONDS, Entry, Etcd, Txn, ahead
from hyperfed_services.store.format import Stored
from hyperfed_services.store.indexer import Indexer
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.staging import DELETION, STAGED, snapshot, split_staged

log = logging.getLogger(__name__)
_OBJECTS = fmt.key(fmt.OBJECTS, "")
_CATCH_UP_SECONDS = 10
_WATCH_LAG_SECONDS = 0.05
_SCAN_SECONDS_PER_RECORD = 4e-6
"""About how long etcd scans each record. The watch gets that long before a scan is asked for."""


class WatchCache:
    def __init__(self, etcd: Etcd, clock: Clock) -> None:
        self._clock = clock
        self._etcd, self._indexer = etcd, Indexer()
        self.listers = Listers(self._indexer)
        self.staging = self._indexer.staging
        self.healthy = False
        """Whether the watch is open."""
        self._moved = asyncio.Event()
        self._writing: dict[str, tuple[bytes | None, object]] = {}
        self._idle = range(0)
        """Revisions of etcd that are known to have changed only other programs' keys."""

    def read_at(self, prefix: str, revision: int) -> AsyncIterator[list[Entry]]:
        """Reads pages of an earlier revision from etcd. Raises ExpiredError if it is compacted."""
        return snapshot(self._etcd, prefix, revision)

    async def sync(self) -> None:
        """Wait until the listers show every write that any hub has acknowledged."""
        latest = await self._etcd.shared_revision()
        deadline = self._clock.monotonic() + _CATCH_UP_SECONDS / 2
        while self._indexer.revision < latest and latest not in self._idle:
            if self._clock.monotonic() > deadline:
                raise UnavailableError("the hub has lost its watch on etcd")
            lag = _WATCH_LAG_SECONDS + self.listers.key_count * _SCAN_SECONDS_PER_RECORD
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(lag):
                    await self.reach(latest)
                return
            # In an etcd that others use too, the watch may never bring that revision.
            known, keys = self._indexer.revision, len(self._indexer.revisions)
            if await self._etcd.unchanged(fmt.PREFIX, known, latest, keys):
                self._idle = range(known, latest + 1)

    async def load(self) -> None:
        gone, latest, values = set(self._indexer.revisions), dict[str, Entry](), dict[str, Any]()
        own: dict[str, Template] = {}
        hidden = self.staging.visible
        # etcd gathers the next page while this one is decoded.
        async with contextlib.aclosing(ahead(self._etcd.pages(fmt.PREFIX))) as pages:
            async for page in pages:
                entries, revision = page
                gone.difference_update(entry.key for entry in entries)
                with uncollected():
                    for key, value, at in entries:
                        if value is not None and (
                            at != self._indexer.revisions.get(key) or key in hidden
                        ):
                            latest[key] = Entry(key, value if key.startswith(STAGED) else None, at)
                            values[key] = own.get(key) or _loaded(key, value, own)
        self._idle = range(0)
        self._indexer.loads += 1
        with uncollected():
            self._take(latest | {key: Entry(key, None, revision) for key in gone}, values, revision)
        self.healthy = True

    async def follow(self) -> None:
        stale = False
        while True:
            try:
                if stale:
                    await self.load()
                stale = False
                async for entries in self._etcd.watch(fmt.PREFIX, self._indexer.revision):
                    self.healthy = True
                    if entries:
                        # Not the header's revision, which may be ahead of the events sent so far.
                        self._apply(entries, entries[-1].revision)
            except ExpiredError:
                stale = True
            except UnavailableError as error:
                if self.healthy:
                    log.warning("%s", error)
                self.healthy = False
                await self._clock.sleep(RETRY_SECONDS)

    async def reach(self, revision: int) -> None:
        """Wait until the listers show a write that was made at `revision`."""
        try:
            async with self._clock.timeout(_CATCH_UP_SECONDS):
                while self._indexer.revision < revision:
                    await self._moved.wait()
        except TimeoutError:
            raise UnavailableError("the hub has lost its watch on etcd") from None

    async def next_change(self, seconds: float) -> None:
        """Waits for a change, for at most that long."""
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(seconds):
                await self._moved.wait()

    @contextlib.contextmanager
    def awaiting(self, txn: Txn) -> Iterator[None]:
        """While a write is under way, its `sources` are cached instead of decoded copies."""
        self._writing |= {key: (txn.writes[key], source) for key, source in txn.sources.items()}
        try:
            yield
        finally:
            for key in txn.sources:
                self._writing.pop(key, None)

    def _read(self, key: str, value: bytes) -> Any:
        written, source = self._writing.pop(key, (None, None))
        if written == value:
            return source
        # Staged objects are built as they come, or a commit would build them all in one block.
        return _loaded(key, value, {}) if key.startswith(STAGED) else fmt.decode(value)

    def _apply(self, entries: Iterable[Entry], revision: int) -> None:
        latest = {entry.key: entry for entry in entries}
        # First, so that a newer format is refused as such, and not for some record's content.
        values = {k: self._read(k, value) for k, value, _ in latest.values() if value is not None}
        self._take(latest, values, revision)

    def _take(self, latest: Mapping[str, Entry], values: Mapping[str, Any], revision: int) -> None:
        self._indexer.update(latest, values, revision)
        self._moved.set()
        self._moved = asyncio.Event()


def _loaded(key: str, value: bytes, own: dict[str, Template]) -> Any:
    """Decodes a record, and puts a workload's templates into `own` under their store keys."""
    data = fmt.decode(value)
    if key.startswith(STAGED) and value != DELETION:
        key = split_staged(key)[1]
    # Such a fault comes again later, unless a newer format has been refused by then.
    with contextlib.suppress(Exception):
        if key.startswith(_OBJECTS):
            data = Stored(**data)
            # In a large store this takes half the time now, while the object is in the CPU's cache.
            for group in data.workload.groups.values() if data.workload else ():
                group.template.prepare()
                own[fmt.key(fmt.TEMPLATES, data.uid, group.template.digest)] = group.template
    return data
