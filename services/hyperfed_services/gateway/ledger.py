"""An agent's reports folded into one, which is never larger than the cluster that it describes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from hyperfed.transport import PART_BYTES
from hyperfed.v1.gateway_pb2 import Report
from hyperfed.v1.member_pb2 import NodeUsage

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
    "nodes": lambda node: ("node", node.name),
    "usage": lambda usage: ("usage", usage.name),
    "children": lambda child: ("child", _attempt(child.id)),
    "fixtures": lambda fixture: ("fixture", _ref(fixture.object)),
}


def _items(part: Report) -> Iterator[tuple[Key, Item]]:
    if part.HasField("member"):
        yield ("member", ""), ("member", part.member.SerializeToString())
    for field, key_of in _FIELDS.items():
        for element in getattr(part, field):
            encoded = element if isinstance(element, str) else element.SerializeToString()
            yield key_of(element), (field, encoded)


class Backlog:
    """What one leader has yet to hear."""

    def __init__(self) -> None:
        self.full = True
        self.changes: dict[Key, Item] = {}
        self.known: set[Key] = set()
        """What it was told of, so that what came and went meanwhile needn't be kept."""


class Ledger:
    def __init__(self) -> None:
        self._state: dict[Key, Item] = {}
        self._begun = False
        self.backlogs: list[Backlog] = []

    def add(self, parts: list[Report]) -> None:
        """Takes all the parts of one report."""
        if any(part.full for part in parts):
            self._state, self._begun = {}, True
            for backlog in self.backlogs:
                backlog.full, backlog.changes = True, {}
        for key, item in (pair for part in parts for pair in _items(part)):
            self._set(key, item, item[0].startswith("removed_"))
            if item[0] == "removed_nodes":
                # Should the node return before a leader hears, its old usage must not.
                empty = NodeUsage(name=str(item[1])).SerializeToString()
                self._set(("usage", item[1]), ("usage", empty), True)

    def _set(self, key: Key, item: Item, removal: bool) -> None:
        if removal:
            self._state.pop(key, None)
        else:
            self._state[key] = item
        for backlog in (backlog for backlog in self.backlogs if not backlog.full):
            if removal and key not in backlog.known:
                backlog.changes.pop(key, None)
            else:
                backlog.changes[key] = item

    def drain(self, backlog: Backlog) -> Iterator[Report]:
        """The parts of one report that brings a leader up to now; none if it is."""
        if not (self._begun and (backlog.full or backlog.changes)):
            return iter(())
        full, changes = backlog.full, backlog.changes
        if full:
            changes, backlog.known = self._state, set()
        for key in changes:
            (backlog.known.add if key in self._state else backlog.known.discard)(key)
        backlog.full, backlog.changes = False, {}
        return _parts(list(changes.values()), full)


def _parts(items: list[Item], full: bool) -> Iterator[Report]:
    part, size = Report(full=full), 0
    for field, encoded in items:
        if size > PART_BYTES:
            part.more = True
            yield part
            part, size = Report(full=full), 0
        size += len(encoded)
        if isinstance(encoded, str):
            part.removed_nodes.append(encoded)
        else:
            (part.member if field == "member" else getattr(part, field).add()).ParseFromString(
                encoded
            )
    yield part
