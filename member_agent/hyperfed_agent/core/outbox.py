"""Holds the state that the hub should know, and builds reports from the parts not yet sent."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from hyperfed.v1 import member_pb2 as pb
from hyperfed.v1.gateway_pb2 import Report
from hyperfed_agent.core.model import Attempt, Ref

PART_BYTES = 1 << 20
"""A report is cut into parts of about this size, well below gRPC's limit for a message."""

K = TypeVar("K")
V = TypeVar("V")


class Table(Generic[K, V]):
    """Current values, and the keys whose value changed. A newer value replaces an unsent one."""

    def __init__(self) -> None:
        self.current: dict[K, V] = {}
        self.changed: dict[K, None] = {}
        self.tracking = False

    def put(self, key: K, value: V | None) -> None:
        if self.current.get(key) == value:
            return
        if value is None:
            del self.current[key]
        else:
            self.current[key] = value
        if self.tracking:
            self.changed[key] = None

    def take(self) -> tuple[list[V], list[K]]:
        """The values to send and the keys that went: everything, unless changes were tracked."""
        keys = self.changed if self.tracking else self.current
        self.changed, self.tracking = {}, True
        values = [self.current[key] for key in keys if key in self.current]
        return values, [key for key in keys if key not in self.current]


def _is_bare(child: pb.ChildReport | None) -> bool:
    return child is not None and child.presence == pb.PRESENCE_PRESENT and not child.phase


class Outbox:
    def __init__(self) -> None:
        self.member = pb.MemberInfo()
        self.nodes: Table[str, pb.Node] = Table()
        self.usage: Table[str, pb.NodeUsage] = Table()
        self.children: Table[Attempt, pb.ChildReport] = Table()
        self.fixtures: Table[Ref, pb.Fixture] = Table()
        self.admissions: Table[str, pb.PodAdmission] = Table()
        self.queue_usage: Table[str, pb.QueueUsage] = Table()
        self._tables = (
            self.queue_usage,
            self.nodes,
            self.usage,
            self.children,
            self.fixtures,
            self.admissions,
        )
        self._sent_member = pb.MemberInfo()
        self._sent_full = False

    def restart(self) -> None:
        """Prepare for a new stream, which must get a full report first."""
        self._sent_member, self._sent_full = pb.MemberInfo(), False
        for table in self._tables:
            table.changed.clear()
            table.tracking = False

    def has_changes(self, synced: bool) -> bool:
        if not synced:
            return self.member.trouble != self._sent_member.trouble
        changed = any(table.changed for table in self._tables)
        return changed or not self._sent_full or self.member != self._sent_member

    @property
    def only_creations(self) -> bool:
        """Whether the only unsent changes are new jobs that have no phase yet."""
        others = any(table.changed for table in self._tables if table is not self.children)
        if others or not self._sent_full or self.member != self._sent_member:
            return False
        return all(map(_is_bare, map(self.children.current.get, self.children.changed)))

    def take(self, synced: bool) -> list[Report]:
        """The parts of the next report. Until `synced`, it carries only the member's trouble."""
        if not self.has_changes(synced):
            return []
        full = synced and not self._sent_full
        tell_member = full or self.member != self._sent_member
        parts = [Report(full=full, member=self.member if tell_member else None)]
        self._sent_member, self._sent_full = self.member, synced
        size = 0
        for field, entry in self._entries() if synced else ():
            if size >= PART_BYTES:
                parts[-1].more = True
                parts.append(Report(full=full))
                size = 0
            getattr(parts[-1], field).append(entry)
            size += len(entry) if isinstance(entry, str) else entry.ByteSize()
        return parts

    def _entries(self) -> Iterator[tuple[str, Message | str]]:
        nodes, removed_nodes = self.nodes.take()
        usage, _ = self.usage.take()
        children, removed_children = self.children.take()
        fixtures, removed_fixtures = self.fixtures.take()
        admissions, removed_admissions = self.admissions.take()
        yield from (("nodes", node) for node in nodes)
        yield from (("usage", entry) for entry in usage)
        yield from (("removed_nodes", name) for name in removed_nodes)
        yield from (("children", child) for child in children)
        yield from (("removed_children", key.to_proto()) for key in removed_children)
        yield from (("fixtures", fixture) for fixture in fixtures)
        yield from (("removed_fixtures", ref.to_proto()) for ref in removed_fixtures)
        yield from (("admissions", admission) for admission in admissions)
        yield from (("removed_admissions", shape) for shape in removed_admissions)
        yield from (("queue_usage", usage) for usage in self.queue_usage.take()[0])
