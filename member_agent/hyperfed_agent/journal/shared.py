"""Keeps a copy of the journal in ConfigMaps in the member, for whichever agent leads next."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

from hyperfed.errors import ConfigError
from hyperfed.jitter import jittered
from hyperfed.kube import KubeClient, KubeError
from hyperfed_agent.core.model import Attempt, Record
from hyperfed_agent.core.resources import CONFIG_MAP
from hyperfed_agent.election.election import Election
from hyperfed_agent.journal.pages import LABEL, Page, Pages
from hyperfed_agent.paths import path_of

log = logging.getLogger(__name__)

GAP_SECONDS = 0.25
"""The pause after a write, so that jobs that end in a burst share the next one."""
LINGER_SECONDS = 1
"""How long a change waits for others to share its write, unless it is a job's end."""
END_WAIT_SECONDS = 5
_FENCE_WAIT_SECONDS = 1
_LAST_WRITE_SECONDS = 2
_REFUSALS = (400, 403, 413, 422)


class SharedJournal:
    def __init__(self, client: KubeClient, election: Election) -> None:
        self.trouble = ""
        """Why the member refuses the journal. A transient failure is only logged."""
        self.on_trouble: Callable[[], None] = lambda: None
        self.was_read = False
        self._client = client
        self._namespace = election.namespace
        self._election = election
        self._pages = Pages()
        self._in_step = False
        """False after a write with an unknown outcome, until the pages are read again."""
        self._records: dict[Attempt, Record] = {}
        self._unshared: dict[Attempt, None] = {}
        self._unshared_ends: dict[str, Attempt] = {}
        """By the UID of the job."""
        self._changed, self._urgent, self._written = (asyncio.Event() for _ in range(3))

    async def load(self, exists: bool = True) -> Mapping[Attempt, Record]:
        """Read earlier leaders' records. If they kept none, `run` reports any lack of rights."""
        failures = 0
        while True:
            try:
                await self._read()
            except (KubeError, ConfigError) as error:
                failures += 1
                self._failed(error, failures, lasting=True)
                if not exists and isinstance(error, KubeError) and error.status == 403:
                    self._changed.set()
                    return {}
                await asyncio.sleep(jittered(failures, 0.1, 3))
            else:
                self._set_trouble("")
                return self._pages.records

    def write(self, changes: Mapping[Attempt, Record | None]) -> None:
        """Queue changes for `run` to store. None deletes a record."""
        for key, record in changes.items():
            before = self._records.pop(key, None)
            if record:
                self._records[key] = record
            if _shared_part(before) != _shared_part(record):
                self._unshared[key] = None
                self._changed.set()
                if record and _outcome(before) != _outcome(record):
                    self._unshared_ends[record.uid] = key
                    self._urgent.set()

    async def before_deleting(self, uid: str) -> None:
        """Wait until a job's end is stored here, since the job is the only other record of it."""
        key = self._unshared_ends.get(uid)
        if not (key and (record := self._records.get(key))):
            return
        patience = _FENCE_WAIT_SECONDS if record.fenced else END_WAIT_SECONDS
        try:
            # Waiting out a refusal would hold up the other writes, such as a fence's deletion.
            async with asyncio.timeout(0 if self.trouble else patience):
                while _outcome(self._pages.records.get(key)) != _outcome(self._records.get(key)):
                    await self._written.wait()
        except TimeoutError:
            if not record.fenced:  # A fence has a deadline, and the Lease lists it too.
                raise KubeError(503, "Unrecorded", "its end isn't in the journal yet") from None

    async def run(self) -> None:
        """Call it after `load`, once `write` has been given all records."""
        self._compare()
        failures = 0
        try:
            while True:
                await self._changed.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        await self._urgent.wait()
                await self._election.until(lambda: self._election.writable_for)
                try:
                    await self._flush()
                    await self._compact()
                except (KubeError, ConfigError) as error:
                    failures += 1
                    lasting = not isinstance(error, KubeError) or error.status in _REFUSALS
                    self._failed(error, failures, lasting)
                    self._changed.set()
                    await asyncio.sleep(jittered(failures, 0.1, 5))
                else:
                    failures = 0
                    self._set_trouble("")
                    await asyncio.sleep(GAP_SECONDS)
        finally:
            if self._unshared and self._election.writable_for:
                with suppress(KubeError, ConfigError, TimeoutError):
                    async with asyncio.timeout(_LAST_WRITE_SECONDS):
                        await self._flush()

    async def _read(self) -> None:
        pages, query = [], {"labelSelector": LABEL, "limit": "20"}
        while True:
            listing = await self._client.get(self._path(), query)
            pages += [Page.read(item) for item in listing.get("items") or ()]
            if not listing["metadata"].get("continue"):
                break
            query["continue"] = listing["metadata"]["continue"]
        self._pages, self._in_step, self.was_read = Pages(pages), True, True

    def _compare(self) -> None:
        stored, wanted = self._pages.records, self._records
        self._unshared = {
            key: None
            for key in stored | wanted
            if _shared_part(stored.get(key)) != _shared_part(wanted.get(key))
        }
        if self._unshared:
            self._changed.set()
            self._urgent.set()

    async def _flush(self) -> None:
        if not self._in_step:
            await self._read()
            self._compare()
        self._changed.clear()
        self._urgent.clear()
        # What changes meanwhile waits for the next round, or a burst would never leave a gap.
        await self._store(list(self._unshared))
        ends = self._unshared_ends.items()
        self._unshared_ends = {uid: key for uid, key in ends if key in self._unshared}
        self._written.set()
        self._written = asyncio.Event()

    async def _store(self, keys: list[Attempt]) -> None:
        left = dict.fromkeys(keys)
        while left:
            page = self._pages.extended((key, self._records.get(key)) for key in left)
            self._begin_write()
            if page.version:
                reply = await self._client.replace(self._path(page.name), page.manifest())
            else:
                reply = await self._client.create(self._path(), page.manifest())
            self._pages.stored(page._replace(version=reply["metadata"]["resourceVersion"]))
            self._in_step = True
            for key, record in page.entries.items():
                if _shared_part(record) == _shared_part(self._records.get(key)):
                    self._unshared.pop(key, None)
                    left.pop(key, None)

    async def _compact(self) -> None:
        while not self._urgent.is_set() and (page := self._pages.surplus):
            await self._store(self._pages.current_in(page))
            self._begin_write()
            await self._client.delete(self._path(page.name))
            self._pages.deleted(page)
            self._in_step = True

    def _begin_write(self) -> None:
        if not self._election.writable_for:
            raise KubeError(503, "NotLeading", "the agent can't renew its Lease")
        self._in_step = False

    def _path(self, name: str = "") -> str:
        return path_of(CONFIG_MAP.at(self._namespace, name))

    def _failed(self, error: Exception, failures: int, lasting: bool) -> None:
        message = f"can't keep the journal in the namespace {self._namespace}: {error}"
        if failures == 1:
            log.warning("%s", message)
        if lasting:
            self._set_trouble(message)

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self.on_trouble()


def _shared_part(record: Record | None) -> Record | None:
    """Drop the fields that a running job shows anyway, and that change too often to write."""
    if record is None or record.ending or record.deleted:
        return record
    return record._replace(phase="", since="", revision=0)


def _outcome(record: Record | None) -> object:
    if not (record and (record.ending or record.fenced or any(record.progress))):
        return None
    return record.ending and record.phase, record.ended, record.fenced, record.progress
