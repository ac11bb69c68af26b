"""Writes, lists, reads and deletes the files of saved logs. The hub's key encrypts each."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from hyperfed.errors import NotFoundError
from hyperfed.v1.inquiry_pb2 import SavedLog
from hyperfed_services.bundles.files import Files, Folder
from hyperfed_services.bundles.transfers import Threads
from hyperfed_services.saved_logs.entries import (
    ARRAY_BYTES,
    JOB_BYTES,
    ROOT,
    Entry,
    charge,
    folder,
    surplus,
)
from hyperfed_services.saved_logs.owners import Owners
from hyperfed_services.store.cipher import Cipher, UnreadableError
from hyperfed_services.store.listers import Listers

log = logging.getLogger(__name__)

_SPARE_DISK_BYTES = 1 << 30
"""Logs leave this much free, for bundles and for the hub's own etcd."""
_WRITERS, _TOGETHER = 8, 8
_MOST_COUNTED = 10_000
_READ_BYTES = 2 << 20


class LogStore:
    def __init__(self, files: Files, listers: Listers, cipher: Cipher) -> None:
        self._files, self._cipher = files, cipher
        self.owners = Owners(listers)
        self._writers, self._readers = Threads(_WRITERS), Threads(_WRITERS)
        self._written = Counter[str]()
        """What this process has written for each owner since it last trimmed that one's logs."""
        self._full = False

    def close(self) -> None:
        self._writers.close()
        self._readers.close()

    async def write(self, logs: Sequence[tuple[str, Entry, SavedLog]]) -> None:
        """Each log comes after its owner and its entry. Writing one again changes nothing."""
        if not (logs and await self._has_room()):
            return
        files, due = [], set()
        if len(self._written) > _MOST_COUNTED:
            self._written.clear()
        for owner, entry, saved in logs:
            path = entry.path(owner)
            files.append((path, data := self._cipher.seal(path, saved.SerializeToString())))
            self._written[owner] += charge(len(data))
            if self._written[owner] > (ARRAY_BYTES if entry.run else JOB_BYTES) // 8:
                due.add(owner)
        parts = (files[at : at + _TOGETHER] for at in range(0, len(files), _TOGETHER))
        await asyncio.gather(*(self._writers.run(self._put, part) for part in parts))
        for owner in due:
            self._written.pop(owner, None)
            await self.trim(owner)

    async def _has_room(self) -> bool:
        if not isinstance(self._files, Folder):
            return True
        full = await self._writers.run(self._files.free_bytes) < _SPARE_DISK_BYTES
        if full and not self._full:
            log.warning("saving no logs while the disk has less than 1 GiB free")
        self._full = full
        return not full

    def _put(self, files: Iterable[tuple[str, bytes]]) -> None:
        for path, data in files:
            self._files.put(path, data)

    async def entries(self, owner: str) -> dict[Entry, int]:
        """Returns the size of each of the owner's files."""
        return await self._readers.run(self._list, folder(owner))

    def _list(self, place: str) -> dict[Entry, int]:
        found = ((Entry.read(path[len(place) :]), size) for path, size in self._files.walk(place))
        return {entry: size for entry, size in found if entry}

    async def read(self, owner: str, entry: Entry) -> SavedLog:
        """Raises NotFoundError with the reason if it can't be had."""
        path = entry.path(owner)
        if (data := await self._readers.run(self._get, path)) is None:
            raise NotFoundError("it has just been deleted")
        try:
            return SavedLog.FromString(self._cipher.unseal(path, data))
        except UnreadableError:
            raise NotFoundError("its file is damaged, or the hub no longer has its key") from None

    def _get(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return b"".join(self._files.read(path, 0, _READ_BYTES))
        return None

    async def usage(self) -> dict[str, tuple[int, int]]:
        """Returns, by owner, what its files count as and the time of their last line."""
        return await self._readers.run(self._add_up)

    def _add_up(self) -> dict[str, tuple[int, int]]:
        found: dict[str, tuple[int, int]] = {}
        for path, size in self._files.walk(f"{ROOT}/"):
            owner, _, name = path.removeprefix(f"{ROOT}/").partition("/")
            (total, end), entry = found.get(owner, (0, 0)), Entry.read(name)
            found[owner] = total + charge(size), max(end, entry.end if entry else 0)
        return found

    async def trim(self, owner: str) -> int:
        """Deletes what is over the owner's limit, and returns what that counted as."""
        return await self._writers.run(self._trim, owner)

    def _trim(self, owner: str) -> int:
        entries = surplus(sizes := self._list(folder(owner)))
        for entry in entries:
            self._files.delete(entry.path(owner))
        return sum(charge(sizes[entry]) for entry in entries)

    async def delete(self, owner: str) -> None:
        await self._writers.run(self._delete, owner)

    def _delete(self, owner: str) -> None:
        for path, _ in list(self._files.walk(folder(owner))):
            self._files.delete(path)
