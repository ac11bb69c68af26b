"""Stores, streams and deletes bundles, and keeps their records and files in step.

A bundle exists once etcd has its record, which is written after its file. A file is deleted only
for a *discard*: a record that names it. An upload writes one before its file, and exchanges it for
the bundle's record at the end. So what a killed upload leaves is known, and a hub whose etcd is
empty or older than its files deletes none of them.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hyperfed.bundles.limits import MAX_ARCHIVE_BYTES, MIB, size_text
from hyperfed.errors import ConfigError, InvalidError, NotFoundError, UnavailableError
from hyperfed_services.bundles import frames
from hyperfed_services.bundles.files import Files, Folder
from hyperfed_services.bundles.records import BundleId, Record, all_records, record_of, why_missing
from hyperfed_services.bundles.transfers import DISK_FULL, Slots, Threads
from hyperfed_services.bundles.uses import BundleUses
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.settings import HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)

DUE = fmt.encode({})
"""A discard whose file may go at once. That of a running upload names its hub instead."""
_MOST_UNUSED_BYTES, _MOST_UNUSED = 4 << 30, 500
_SPARE_DISK_BYTES = 256 * MIB
"""Uploads leave this much free, since the hub's own etcd may be on the same disk."""
_TRIES = 5
_NO_FILES = (
    "this hub has no place for bundles. It uses --etcd, so it may have replicas that can't read "
    "its folder. Start every hub process with --bundle-store s3://BUCKET/PREFIX, or with a folder "
    "that they share (in the chart, set bundles.s3.bucket or bundles.claim)"
)


def open_files(settings: HubSettings) -> Files | None:
    """Returns None if the hub may have replicas, and no place was named that they share."""
    place = settings.bundle_store
    if place.startswith("s3://"):
        # Imported late, since boto3 would slow the start of every hub.
        from hyperfed_services.bundles.s3 import Bucket

        return Bucket(place, settings.bundle_endpoint)
    if settings.bundle_endpoint:
        raise ConfigError("--bundle-endpoint needs --bundle-store s3://BUCKET/PREFIX")
    if "://" in place:
        raise ConfigError(f"--bundle-store takes a folder or s3://BUCKET/PREFIX, and not {place}")
    if place:
        return Folder(Path(place))
    return None if settings.etcd else Folder(settings.data_dir / "bundles")


def discard_key(file: str) -> str:
    return fmt.key(fmt.DISCARDS, file)


class BundleStore:
    def __init__(self, files: Files | None, store: StoreWriter, hub: str, clock: Clock) -> None:
        self._given_files, self._hub, self._clock = files, hub, clock
        self._store, self._listers = store, store.listers
        self.uses = BundleUses(store.listers)
        self._uploads = Slots("uploads", total=16, each=4)
        self._downloads = Slots("downloads", total=64, each=8)
        self._arriving: dict[Record, BundleId] = {}
        self._clearing: set[asyncio.Task[None]] = set()
        self._threads = Threads(4)

    def close(self) -> None:
        for task in self._clearing:
            task.cancel()
        self._threads.close()

    @property
    def configured(self) -> bool:
        return self._given_files is not None

    @property
    def _files(self) -> Files:
        if not self._given_files:
            raise InvalidError(_NO_FILES)
        return self._given_files

    async def file_sizes(self) -> dict[str, int]:
        return await self._threads.run(self._files.sizes)

    async def offer(self, id_: BundleId, size: int) -> bool:
        """Returns whether the bundle is there. If not, raises what would refuse its upload."""
        if await self._renew(id_):
            return True
        await self._check_disk(size)
        self._check_quota(id_, size)
        self._uploads.check(f"namespace {id_.namespace}")
        return False

    async def _renew(self, id_: BundleId) -> bool:
        """Rewrites the record if its file is sound, which makes the collector wait anew."""
        for _ in range(_TRIES):
            record, revision = record_of(self._listers, id_), self._listers.revision_of(id_.key)
            if not record or record.damaged:
                return False
            if await self._threads.run(self._files.size, record.file) != frames.file_size(record):
                return False
            txn = Txn({id_.key: replace(record, lost=0).encoded()}, {id_.key: revision})
            await self._store.commit(txn)
            # Another caller's renewal is as good as this one's.
            if record_of(self._listers, id_) == replace(record, lost=0):
                return True
        raise UnavailableError("the bundle kept changing; try again")

    async def _check_disk(self, size: int) -> None:
        if not 0 < size <= MAX_ARCHIVE_BYTES:
            raise InvalidError(
                f"a bundle's archive has from 1 byte to {MAX_ARCHIVE_BYTES >> 20} MiB"
            )
        free = await self._threads.run(self._files.free_bytes)
        if free - size - sum(record.size for record in self._arriving) < _SPARE_DISK_BYTES:
            raise StoreFullError(DISK_FULL)

    def _check_quota(self, id_: BundleId, size: int) -> None:
        if id_ in self.uses:
            return
        held = all_records(self._listers, id_.namespace).items()
        sizes = [record.size for each, record in held if each not in self.uses]
        sizes += (r.size for r, each in self._arriving.items() if each.namespace == id_.namespace)
        if len(sizes) >= _MOST_UNUSED or sum(sizes) + size > _MOST_UNUSED_BYTES:
            raise StoreFullError(
                f"namespace {id_.namespace} has {len(sizes)} bundles of {size_text(sum(sizes))} "
                f"that no job uses, and may have {_MOST_UNUSED} of "
                f"{size_text(_MOST_UNUSED_BYTES)}. Each is deleted an hour after its last use"
            )

    async def upload(self, id_: BundleId, size: int, chunks: AsyncIterator[bytes]) -> None:
        """`chunks` must come to `size` bytes, or raise an error."""
        await self._check_disk(size)
        # No await lies between this check and the entry in `_arriving`.
        self._check_quota(id_, size)
        record = Record(secrets.token_hex(16), size, secrets.token_hex(32))
        with self._uploads.take(f"namespace {id_.namespace}"):
            self._arriving[record] = id_
            try:
                txn = Txn({discard_key(record.file): fmt.encode({"hub": self._hub})})
                begun = (await self._store.commit(txn)).revision
                await self._write(id_, record, chunks)
                if not await self._publish(id_, record, begun):
                    # Its discard may have been carried out before the file was there.
                    await self._threads.run(self._files.delete, record.file)
                    raise UnavailableError("the upload was given up before its end; try again")
            finally:
                del self._arriving[record]
                # When a client hangs up, its stream ends, and only then is the call cancelled.
                self._clearing.add(task := asyncio.create_task(self._clear([record.file])))
                task.add_done_callback(self._clearing.discard)
                await asyncio.shield(task)

    async def _write(self, id_: BundleId, record: Record, chunks: AsyncIterator[bytes]) -> None:
        writer, thread = frames.Writer(self._files, record, id_.digest), Threads()
        files, whole = self._files, False

        def end() -> None:
            writer.close()
            # A cancelled upload's thread may have made the file after its discard was carried out.
            if not whole:
                files.delete(record.file)

        try:
            async for chunk in chunks:
                await thread.run(writer.write, chunk)
            await thread.run(writer.finish)
            whole = True
        finally:
            thread.close(end)

    async def _publish(self, id_: BundleId, record: Record, begun: int) -> bool:
        """Returns whether the bundle is stored now, by this upload or by another."""
        own = discard_key(record.file)
        for _ in range(_TRIES):
            old, revision = record_of(self._listers, id_), self._listers.revision_of(id_.key)
            if await self._renew(id_):
                return True
            txn = Txn({id_.key: record.encoded(), own: None}, {id_.key: revision, own: begun})
            txn.writes |= {discard_key(old.file): DUE} if old else {}
            if (await self._store.commit(txn)).done:
                return True
        return False

    async def discard(self, file: str) -> None:
        """Deletes the file if it has a discard. That is safe at any time, and on any hub."""
        key = discard_key(file)
        # The write keeps an upload that still runs from making this file a bundle.
        revision = self._listers.revision_of(key)
        if revision and (await self._store.commit(Txn({key: DUE}, {key: revision}))).done:
            await self._threads.run(self._files.delete, file)
            await self._store.commit(Txn({key: None}))

    async def discard_own(self) -> None:
        """Deletes what this hub was uploading when it was killed. Start it before serving."""
        own = [
            file for file, data in self._listers.discards.items() if data.get("hub") == self._hub
        ]
        await self._clear(own if self.configured else [])

    async def _clear(self, files: list[str]) -> None:
        with suppress(UnavailableError, StoreFullError):  # The collector tries again.
            for file in files:
                await self.discard(file)

    async def download(
        self, id_: BundleId, offset: int, reader: str
    ) -> AsyncGenerator[tuple[bytes, int]]:
        """Yields at least one chunk, each with the archive's size. `reader` is for the limits."""
        if not (record := record_of(self._listers, id_)):
            raise NotFoundError(why_missing(id_, None))
        if offset > record.size:
            raise InvalidError(f"the offset is beyond the bundle's {record.size} bytes")
        if offset == record.size:
            yield b"", record.size
            return
        with self._downloads.take(reader):
            chunks, thread = frames.read(self._files, record, offset), Threads()
            try:
                while chunk := await thread.run(next, chunks, b""):
                    yield chunk, record.size
            except frames.MissingError:
                raise NotFoundError(why_missing(id_, replace(record, lost=1))) from None
            except frames.DamagedError:
                raise NotFoundError(await self._note_damage(id_, record)) from None
            finally:
                thread.close(chunks.close)

    async def _note_damage(self, id_: BundleId, record: Record) -> str:
        damaged = replace(record, damaged=record.damaged or self._clock.now())
        log.error("%s, in the file %s", fault := why_missing(id_, damaged), record.file)
        if record_of(self._listers, id_) == record != damaged:
            expect = {id_.key: self._listers.revision_of(id_.key)}
            await self._store.commit(Txn({id_.key: damaged.encoded()}, expect))
        return fault
