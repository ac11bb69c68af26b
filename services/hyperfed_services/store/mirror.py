"""The store's content in memory, kept current by one watch. Every service reads from here."""

import asyncio
import bisect
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hyperfed.errors import ExpiredError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kinds.template import Template
from hyperfed.registry import CLUSTER, KINDS, Kind
from hyperfed_hub.model.records import Placement
from hyperfed_hub.policy.catalog import Catalog, ref_of
from hyperfed_services.runtime.gc import uncollected
from hyperfed_services.store import format as fmt
from hyperfed_services.store.batches import Batches
from hyperfed_services.store.etcd import Entry, Etcd, Result, Txn, ahead
from hyperfed_services.store.format import Name, Stored
from hyperfed_services.store.seal import SEAL, refuse_unfinished
from hyperfed_services.store.staging import DELETION, STAGED, Staging, split_staged

log = logging.getLogger(__name__)
RETRY_SECONDS = 0.2
_CATCH_UP_SECONDS = 10
_WATCH_LAG_SECONDS = 0.05
_SCAN_SECONDS_PER_RECORD = 4e-6
"""About what etcd takes to tell whether anything has changed. The watch gets as long first."""


@dataclass
class Delta:
    """What one batch of transactions changed. The mirror has all of it already."""

    objects: list[tuple[Stored | None, Stored | None]] = field(default_factory=list)
    """Each as it was and as it is."""
    placements: list[str] = field(default_factory=list)
    plain: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def of_clusters(self) -> bool:
        return any(stored and stored.kind is CLUSTER for pair in self.objects for stored in pair)


class Mirror:
    def __init__(self, etcd: Etcd) -> None:
        self.etcd = etcd
        self.revision = 0
        self.loads = 0
        """How often the store was read whole. Across a load it may have gone back in time."""
        self.healthy = False
        self.objects: defaultdict[Kind, dict[Name, Stored]] = defaultdict(dict)
        self._kinds = {kind.key: kind for kind in KINDS}
        self.workloads: dict[str, Stored] = {}
        """By UID, like `templates` and `placements`."""
        self.catalog = Catalog()
        self.templates: dict[str, dict[str, Template]] = {}
        self.placements: dict[str, Placement] = {}
        self.plain: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        """The other sections, as stored."""
        self.audited: Callable[[Txn, Awaitable[Any]], Awaitable[Any]] = lambda _, write: write
        """Awaits each write, which begins only then. The audit log puts itself here."""
        self.staging = Staging()
        self.batches = Batches(self)
        """For writes of more objects than one transaction holds."""
        self._revisions: dict[str, int] = {}
        self._listeners: list[Callable[[Delta], None]] = []
        self._names: dict[Kind, list[Name]] = {}
        self._moved = asyncio.Event()
        self._writing: dict[str, tuple[bytes | None, object]] = {}
        self._idle = range(0)
        """Revisions of etcd that are known to have changed only other programs' keys."""

    def revision_of(self, key: str) -> int:
        return self.staging.visible.get(key) or self._revisions.get(key, 0)

    def shows(self, revisions: Mapping[str, int]) -> bool:
        return all(self.revision_of(key) == revision for key, revision in revisions.items())

    @property
    def records(self) -> int:
        return len(self._revisions)

    def names(self, kind: Kind) -> Sequence[Name]:
        """In order. It changes with the store, so it must not be walked across an await."""
        if kind not in self._names:
            self._names[kind] = sorted(self.objects[kind])
        return self._names[kind]

    def listen(self, listener: Callable[[Delta], None]) -> None:
        """The listener first hears of all that exists. It must not block or write."""
        self._listeners.append(listener)
        existing = [(None, stored) for table in self.objects.values() for stored in table.values()]
        plain = defaultdict(list, {section: list(table) for section, table in self.plain.items()})
        listener(Delta(list(existing), list(self.placements), plain))

    def unlisten(self, listener: Callable[[Delta], None]) -> None:
        self._listeners.remove(listener)

    async def sync(self) -> None:
        """Wait until the mirror shows every write that any hub has acknowledged."""
        latest = await self.etcd.shared_revision()
        deadline = asyncio.get_running_loop().time() + _CATCH_UP_SECONDS / 2
        while self.revision < latest and latest not in self._idle:
            if asyncio.get_running_loop().time() > deadline:
                raise UnavailableError("the hub has lost its watch on etcd")
            lag = _WATCH_LAG_SECONDS + self.records * _SCAN_SECONDS_PER_RECORD
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(lag):
                    await self.reach(latest)
                return
            # In an etcd that others use too, the watch may never bring that revision.
            known, keys = self.revision, len(self._revisions)
            if await self.etcd.unchanged(fmt.PREFIX, known, latest, keys):
                self._idle = range(known, latest + 1)

    async def load(self) -> None:
        gone, latest, values = set(self._revisions), dict[str, Entry](), dict[str, Any]()
        own: dict[str, Template] = {}
        hidden = self.staging.visible
        # etcd gathers the next page while this one is decoded.
        async with contextlib.aclosing(ahead(self.etcd.pages(fmt.PREFIX))) as pages:
            async for page in pages:
                entries, revision = page
                gone.difference_update(entry.key for entry in entries)
                with uncollected():
                    for key, value, at in entries:
                        if value is not None and (at != self._revisions.get(key) or key in hidden):
                            latest[key] = Entry(key, value if key.startswith(STAGED) else None, at)
                            values[key] = own.get(key) or _loaded(key, value, own)
        self._idle = range(0)
        self.loads += 1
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
                async for entries in self.etcd.watch(fmt.PREFIX, self.revision):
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
                await asyncio.sleep(RETRY_SECONDS)

    async def reach(self, revision: int) -> None:
        """Wait until the mirror shows a write that was made at `revision`."""
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while self.revision < revision:
                    await self._moved.wait()
        except TimeoutError:
            raise UnavailableError("the hub has lost its watch on etcd") from None

    async def next_change(self, seconds: float) -> None:
        """Wait for one, for at most that long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._moved.wait()

    async def commit(self, txn: Txn) -> Result:
        """On return the mirror shows the writes or, as a rule, whatever made them fail."""
        with self.awaiting(txn):
            result: Result = await self.audited(txn, self.batches.outside(txn))
            puts = any(value is not None for value in txn.writes.values())
            # Deleting what isn't there makes no revision to wait for.
            if not result.done or puts or any(map(self.revision_of, txn.writes)):
                await self.reach(result.revision)
        return result

    @contextlib.contextmanager
    def awaiting(self, txn: Txn) -> Iterator[None]:
        """Those of its values that come back meanwhile are taken from their `sources`."""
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
        """A key without one of the `values` was deleted."""
        delta = Delta()
        refuse_unfinished(values.get(SEAL))
        for key, entry in latest.items():
            if values.get(key) is None:
                self._revisions.pop(key, None)
            else:
                self._revisions[key] = entry.revision
        latest, values = self.staging.resolve(latest, values)
        # A placement is read after the templates that it names.
        for entry in sorted(latest.values(), key=lambda e: e.key.startswith(_PLACEMENTS)):
            section, _, rest = entry.key.removeprefix(fmt.PREFIX).partition("/")
            data = values.get(entry.key)
            if section == fmt.OBJECTS:
                if stored := Stored(**data) if isinstance(data, dict) else data:
                    stored.revision = entry.revision
                self._set_object(rest, stored, delta)
            elif section == fmt.TEMPLATES:
                self._set_template(rest, data)
            elif section == fmt.PLACEMENTS:
                self._set_placement(rest, data)
                delta.placements.append(rest)
            else:
                self.plain[section].pop(rest, None)
                self.plain[section].update({} if data is None else {rest: data})
                delta.plain[section].append(rest)
        self.revision = revision
        for listener in self._listeners:
            listener(delta)
        self._moved.set()
        self._moved = asyncio.Event()

    def _set_object(self, path: str, new: Stored | None, delta: Delta) -> None:
        word, namespace, name = path.split("/")
        if new:
            self._kinds.setdefault(word, new.kind)
        table = self.objects[self._kinds[word]] if word in self._kinds else {}
        if old := table.pop((namespace, name), None):
            self.workloads.pop(old.uid, None)
            if not old.workload:
                self.catalog.remove(ref_of(old.object))
        if new:
            table[new.name] = new
            if new.workload:
                self.workloads[new.uid] = new
            else:
                self.catalog.put(new.object)
        if either := old or new:
            delta.objects.append((old, new))
            if not (old and new) and (names := self._names.get(self._kinds[word])) is not None:
                at = bisect.bisect_left(names, either.name)
                names[at : at + bool(old)] = [new.name] if new else []

    def _set_template(self, path: str, manifest: Json | Template | None) -> None:
        uid, digest = path.split("/")
        templates = self.templates.setdefault(uid, {})
        templates.pop(digest, None)
        if isinstance(manifest, Template):
            templates[digest] = manifest
        elif manifest is not None:
            templates[digest] = self._own_template(uid, digest) or Template(manifest)
        elif not templates:
            del self.templates[uid]

    def _own_template(self, uid: str, digest: str) -> Template | None:
        """Most children run their workload's template unchanged, and one copy serves both."""
        stored = self.workloads.get(uid)
        groups = stored.workload.groups.values() if stored and stored.workload else ()
        return next((g.template for g in groups if g.template.digest == digest), None)

    def _set_placement(self, uid: str, data: Json | Placement | None) -> None:
        if data is None:
            self.placements.pop(uid, None)
        elif isinstance(data, Placement):
            self.placements[uid] = data
        else:
            templates = self.templates.get(uid, {})
            self.placements[uid] = fmt.decode_placement(data, templates.__getitem__)


_PLACEMENTS, _OBJECTS = fmt.key(fmt.PLACEMENTS), fmt.key(fmt.OBJECTS, "")


def _loaded(key: str, value: bytes, own: dict[str, Template]) -> Any:
    """Puts a workload's templates into `own`, under the keys of their records."""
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
