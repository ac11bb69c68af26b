"""Describes how a write that is too large for one transaction is stored, and reads it back.

Such a *batch* has an id, and goes through these states:

1. `batches/ID/open` exists. Each value is put under `staged/ID/`, where it means nothing yet.
2. One transaction replaces `open` with `committed`. From that revision on, every staged value
   stands for its object, whatever the object's own key holds.
3. The values move to their own keys, a few at a time, and then `committed` is deleted.

Deleting `open` ends a batch for good. That and clearing its values are plain deletions, which a
full etcd still takes. `batches.py` does the writing.
"""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Entry, Etcd

MARKERS, STAGED = fmt.key(fmt.BATCHES, ""), fmt.key(fmt.STAGED, "")
OPEN, COMMITTED = "open", "committed"
DELETION = fmt.encode({})
"""The staged value of an object that the batch deletes."""

Changes = tuple[Mapping[str, Entry], Mapping[str, Any]]
"""The keys that changed, and the decoded values of those that weren't deleted."""


def marker_key(id_: str, state: str) -> str:
    return f"{MARKERS}{id_}/{state}"


def staged_key(id_: str, key: str = "") -> str:
    return f"{STAGED}{id_}/{key.removeprefix(fmt.PREFIX)}"


def split_staged(staged: str) -> tuple[str, str]:
    """The batch's id, and the object's own key."""
    id_, _, rest = staged.removeprefix(STAGED).partition("/")
    return id_, fmt.PREFIX + rest


class Value(NamedTuple):
    encoded: bytes | None
    """None for a deletion, like `decoded`."""
    decoded: Any
    revision: int


@dataclass
class Batch:
    opened: int = 0
    """The revision of that marker, or 0 while there is none. So is `committed`."""
    committed: int = 0
    patience: float = 0
    """Seconds without a write after which its writer counts as gone."""
    values: dict[str, Value] = field(default_factory=dict)
    """By the object's own key."""
    changed: int = 0
    """The revision of its latest write."""


class Staging:
    """The batches in the store. It turns changes of etcd's keys into changes of objects."""

    def __init__(self) -> None:
        self.batches: dict[str, Batch] = {}
        self.visible: dict[str, int] = {}
        """The objects that a staged value stands for, each with the revision of its commit."""
        self.last_commit = 0
        """The revision of the latest one seen."""

    def resolve(self, latest: Mapping[str, Entry], values: Mapping[str, Any]) -> Changes:
        own = [entry for key, entry in latest.items() if key.startswith((MARKERS, STAGED))]
        if not (own or self.visible):
            return latest, values
        affected = dict[str, None]()
        for entry in own:
            take = self._take_marker if entry.key.startswith(MARKERS) else self._take_value
            affected |= dict.fromkeys(take(entry, values.get(entry.key)))
        self.batches = {
            i: b for i, b in self.batches.items() if b.opened or b.committed or b.values
        }
        entries = {k: entry for k, entry in latest.items() if not k.startswith((MARKERS, STAGED))}
        decoded = {key: values.get(key) for key in entries}
        batch = next((batch for batch in self.batches.values() if batch.committed), Batch())
        for key in affected | dict.fromkeys(key for key in entries if key in self.visible):
            value = batch.values.get(key)
            if value and self.visible.get(key) == batch.committed:
                entries.pop(key, None)
            elif value:
                self.visible[key] = batch.committed
                entries[key], decoded[key] = Entry(key, None, batch.committed), value.decoded
            elif self.visible.pop(key, 0):
                # Unless it has moved to its own key, that was deleted before it.
                entries.setdefault(key, Entry(key, None, 0))
        return entries, decoded

    def _changed(self, id_: str, revision: int) -> Batch:
        batch = self.batches.setdefault(id_, Batch())
        batch.changed = max(batch.changed, revision)
        return batch

    def _take_marker(self, entry: Entry, data: Any) -> list[str]:
        id_, _, state = entry.key.removeprefix(MARKERS).partition("/")
        batch, revision = self._changed(id_, entry.revision), 0 if data is None else entry.revision
        if state == OPEN:
            batch.opened, batch.patience = revision, data["patience"] if data else 0
            return []
        # The deletion stands in for a commit that came and went between two looks.
        self.last_commit = max(self.last_commit, batch.committed or entry.revision)
        batch.committed = revision
        return list(batch.values)

    def _take_value(self, entry: Entry, data: Any) -> list[str]:
        id_, key = split_staged(entry.key)
        values = self._changed(id_, entry.revision).values
        if data is None:
            values.pop(key, None)
        elif entry.value == DELETION:
            values[key] = Value(None, None, entry.revision)
        else:
            values[key] = Value(entry.value, data, entry.revision)
        return [key]


async def snapshot(etcd: Etcd, prefix: str, revision: int) -> AsyncIterator[list[Entry]]:
    """Yields pages of what the listers would show under a prefix at that revision."""
    staged: dict[str, Entry] = {}
    markers, _ = await etcd.read(MARKERS, revision)
    for marker in markers:
        id_, _, state = marker.key.removeprefix(MARKERS).partition("/")
        if state == COMMITTED:
            for entry in (await etcd.read(staged_key(id_, prefix), revision))[0]:
                key = split_staged(entry.key)[1]
                staged[key] = Entry(key, entry.value, marker.revision)
    async for entries, _ in etcd.pages(prefix, revision):
        yield [entry for entry in entries if entry.key not in staged]
    yield [entry for entry in staged.values() if entry.value != DELETION]
