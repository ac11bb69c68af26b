"""Deletes the bundles that nothing needs, and notes those whose files are missing.

It times things in memory, by how long it has seen a record unchanged. So no clock of another hub
matters, and after a restore or a new election everything gets its full time again.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

from hyperfed.bundles.limits import UPLOAD_SECONDS
from hyperfed.errors import UnavailableError
from hyperfed_services.bundles.frames import file_size
from hyperfed_services.bundles.records import BundleId, all_records, record_of, why_missing
from hyperfed_services.bundles.store import DUE, BundleStore, discard_key
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)

GRACE_SECONDS = 3600
_SWEEP_SECONDS = 60
_OBJECTS_GUARD = fmt.key(fmt.GUARDS, fmt.OBJECT_WRITES)
_TOGETHER, _TRIES = 50, 10


class Collector:
    def __init__(self, bundles: BundleStore, store: StoreWriter, clock: Clock) -> None:
        self._bundles, self._store, self._listers = bundles, store, store.listers
        self._clock = clock
        self._idle: dict[tuple[str, int], float] = {}
        """For each unused bundle and each upload, by key and revision: when it was first seen."""

    async def run(self) -> None:
        while True:
            await self.sweep()
            await self._clock.sleep(_SWEEP_SECONDS)

    async def sweep(self) -> None:
        for step in (self._collect, self._note_missing):
            try:
                await step()
            except (UnavailableError, StoreFullError) as error:
                log.warning("can't look after the bundles: %s", error)

    def _idle_for(self, key: str) -> float:
        now = self._clock.monotonic()
        return now - self._idle.get((key, self._listers.revision_of(key)), now)

    async def _collect(self) -> None:
        listers, now = self._listers, self._clock.monotonic()
        unused = [id_ for id_ in all_records(listers) if id_ not in self._bundles.uses]
        keys = [*(id_.key for id_ in unused), *map(discard_key, listers.discards)]
        versions = ((key, listers.revision_of(key)) for key in keys)
        self._idle = {version: self._idle.get(version, now) for version in versions}
        due = list(filter(self._is_due, unused))
        for start in range(0, len(due), _TOGETHER):
            await self._remove(due[start : start + _TOGETHER])
        for file, upload in list(listers.discards.items()):
            if not upload or self._idle_for(discard_key(file)) > UPLOAD_SECONDS:
                await self._bundles.discard(file)

    def _is_due(self, id_: BundleId) -> bool:
        return id_ not in self._bundles.uses and self._idle_for(id_.key) >= GRACE_SECONDS

    async def _remove(self, ids: Iterable[BundleId]) -> None:
        """It reads and writes the guard of objects, as an apply does, so the two can't cross."""
        listers = self._listers
        for _ in range(_TRIES):
            txn = Txn(expect={_OBJECTS_GUARD: listers.revision_of(_OBJECTS_GUARD)})
            for id_ in filter(self._is_due, ids):
                if record := record_of(listers, id_):
                    txn.writes |= {id_.key: None, discard_key(record.file): DUE}
                    txn.writes[_OBJECTS_GUARD] = fmt.encode({})
                    txn.expect[id_.key] = listers.revision_of(id_.key)
            if not txn.writes or (await self._store.commit(txn)).done:
                return

    async def _note_missing(self) -> None:
        # The records come first, since a newer one's file may not be in the list.
        records = all_records(self._listers)
        sizes = await self._bundles.file_sizes() if records else {}
        for id_, record in records.items():
            missing = sizes.get(record.file) != file_size(record)
            if missing == bool(record.lost) or record_of(self._listers, id_) != record:
                continue
            noted = replace(record, lost=self._clock.now() if missing else 0)
            if missing:
                log.warning("%s; its file is %s", why_missing(id_, noted), record.file)
            expect = {id_.key: self._listers.revision_of(id_.key)}
            await self._store.commit(Txn({id_.key: noted.encoded()}, expect))
