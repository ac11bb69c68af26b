"""Merges an agent's reports into one, so that its size is bounded by the cluster's.

A new or slow leader is brought up to date from it, without asking the agent.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from sys import intern
from typing import Any

from hyperfed.transport import PART_BYTES
from hyperfed.v1.gateway_pb2 import Report
from hyperfed.v1.member_pb2 import NodeUsage
from hyperfed.v1.unparsed_pb2 import UnparsedReport

Key = tuple[str, Hashable]
Item = tuple[str, bytes | str]
"""A field of Report and one encoded element. A message would keep its whole report in memory."""


def _attempt(id_: Any) -> Hashable:
    return id_.workload_uid, id_.child, id_.attempt


def _ref(ref: Any) -> Hashable:
    return ref.kind, ref.namespace, ref.name


# Removals come first, as they do when the hub reads a part.
_FIELDS: dict[str, Callable[[Any], Key]] = {
    "removed_nodes": lambda name: ("node", name),
    "removed_children": lambda id_: ("child", _attempt(id_)),
    "removed_fixtures": lambda ref: ("fixture", _ref(ref)),
    "removed_admissions": lambda shape: ("admission", shape),
    "admissions": lambda admission: ("admission", admission.shape),
    "children": lambda child: ("child", _attempt(child.id)),
    "fixtures": lambda fixture: ("fixture", _ref(fixture.object)),
    "queue_usage": lambda usage: ("queue usage", usage.cluster_queue),
}
_NUMEROUS = {"nodes": "node", "usage": "usage"}


def _items(part: Report) -> Iterator[tuple[Key, Item]]:
    if part.HasField("member"):
        yield ("member", ""), ("member", part.member.SerializeToString())
    for field, key_of in _FIELDS.items():
        for element in getattr(part, field):
            encoded = element if isinstance(element, str) else element.SerializeToString()
            yield key_of(element), (field, encoded)
    if part.nodes or part.usage:
        unparsed = UnparsedReport.FromString(part.SerializeToString())
        for field, word in _NUMEROUS.items():
            pairs = zip(getattr(part, field)[:], getattr(unparsed, field)[:], strict=True)
            for element, encoded in pairs:
                yield (word, intern(element.name)), (field, encoded)


class Backlog:
    """The changes that one leader has yet to receive."""

    def __init__(self, *, only_children: bool = False) -> None:
        self.only_children = only_children
        self.full = True
        self.changes: dict[Key, Item] = {}
        self.unheard: set[Key] = set()
        """Keys that the leader never received. If one is removed again, nothing need be sent."""

    def includes(self, key: Key) -> bool:
        return not self.only_children or key[0] == "child"

    def note(self, key: Key, item: Item, *, existed: bool, removal: bool) -> None:
        if removal and key in self.unheard:
            self.unheard.remove(key)
            del self.changes[key]
        elif existed or not removal:
            if not (existed or key in self.changes):
                self.unheard.add(key)
            self.changes[key] = item


class ReportCache:
    def __init__(self) -> None:
        self._state: dict[Key, Item] = {}
        self.begun = False
        self.backlogs: list[Backlog] = []

    def add(self, parts: list[Report]) -> None:
        """Takes all the parts of one report."""
        if full := any(part.full for part in parts):
            self._state, self.begun = {}, True
            for backlog in self.backlogs:
                backlog.full, backlog.changes = True, {}
        for key, item in (pair for part in parts for pair in _items(part)):
            if full and item[0] in _NUMEROUS:
                self._state[key] = item
                continue
            self._set(key, item, item[0].startswith("removed_"))
            if item[0] == "removed_nodes":
                # Should the node return before a leader hears, its old usage must not.
                empty = NodeUsage(name=str(item[1])).SerializeToString()
                self._set(("usage", item[1]), ("usage", empty), True)

    def _set(self, key: Key, item: Item, removal: bool) -> None:
        existed = key in self._state
        if removal:
            self._state.pop(key, None)
        else:
            self._state[key] = item
        for backlog in self.backlogs:
            if not backlog.full and backlog.includes(key):
                backlog.note(key, item, existed=existed, removal=removal)

    def drain(self, backlog: Backlog) -> Iterator[Report]:
        """Returns the parts of a report that brings a leader up to date, if it needs one."""
        if not (self.begun and (backlog.full or backlog.changes)):
            return iter(())
        full, changes = backlog.full, self._state if backlog.full else backlog.changes
        backlog.full, backlog.changes, backlog.unheard = False, {}, set()
        return _parts([item for key, item in changes.items() if backlog.includes(key)], full)


def _parts(items: list[Item], full: bool) -> Iterator[Report]:
    fields, size = defaultdict[str, list[Any]](list), 0
    for field, encoded in items:
        if size > PART_BYTES:
            yield _part(fields, Report(full=full, more=True))
            fields, size = defaultdict(list), 0
        size += len(encoded)
        fields[field].append(encoded)
    yield _part(fields, Report(full=full))


def _part(fields: dict[str, list[Any]], part: Report) -> Report:
    if numerous := {field: fields.pop(field) for field in _NUMEROUS if field in fields}:
        part.MergeFromString(UnparsedReport(**numerous).SerializeToString())
    part.removed_nodes.extend(fields.pop("removed_nodes", ()))
    part.removed_admissions.extend(fields.pop("removed_admissions", ()))
    for field, elements in fields.items():
        for encoded in elements:
            element = part.member if field == "member" else getattr(part, field).add()
            element.ParseFromString(encoded)
    return part
