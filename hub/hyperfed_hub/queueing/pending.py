"""Waiting work, in lines of demands that fail together. A line that has failed sleeps until
something happens that could help it, so a turn is spent only on work that may go on."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from hyperfed_hub.cache.cluster_info import Member
from hyperfed_hub.cache.state import Federation
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.placement.request import Demand
from hyperfed_hub.policy.catalog import Priority, Queue
from hyperfed_hub.queueing.hints import Appetite, Watch
from hyperfed_hub.queueing.ordering import Entry, Order

T = TypeVar("T")
_ORDER = attrgetter("order")


@dataclass(eq=False, slots=True)
class Line:
    key: Hashable
    queue: str
    priority: Priority
    appetite: Appetite
    entries: list[Entry] = field(default_factory=list)
    """In order, and never empty."""
    order: Order | None = None
    """Its place among the starved lines, if it has one."""
    hopeless: bool = False
    """No end of the hub's other work would make room for it."""

    @property
    def demand(self) -> Demand:
        return self.entries[0].demand


class Lines:
    def __init__(self, state: Federation) -> None:
        self._state = state
        self.waiting: dict[str, list[Entry]] = {}
        self.awake: dict[str, dict[Line, None]] = {}
        """By queue."""
        self.starved: dict[str, list[Line]] = {}
        """By queue and in order: those for whose first entry room or quota may be kept."""
        self.crossing: Counter[str] = Counter()
        """How many lines of each queue are charged to another."""
        self._lines: dict[Hashable, Line] = {}
        self._places: dict[str, list[Order]] = {}
        self._ageing: list[tuple[float, int, Line]] = []
        self._young: dict[Line, float] = {}
        self._pushes = 0
        self._for_room = Watch[Line](Member.room)
        self._for_hope = Watch[Line](Member.vacated_room)
        self._for_quota: defaultdict[str, dict[Line, None]] = defaultdict(dict)
        self._for_victims: defaultdict[int, dict[Line, None]] = defaultdict(dict)
        self._ruled: dict[Line, None] = {}
        """Those that any change of a cluster may concern."""
        self._rooms_seen = self._rules_seen = self._refunds_seen = 0

    def put(self, uid: str, demands: Iterable[Demand], priority: Priority) -> None:
        """Replace a workload's entries."""
        old = self.waiting.pop(uid, [])
        lined = ((demand, self._line(demand, priority)) for demand in demands)
        new = [Entry.of(demand, priority, line.queue, line) for demand, line in lined]
        if not (old or new):
            return
        touched = {line_of(entry): None for entry in (*old, *new)}
        for line in touched:
            self._unrank(line)
        for entry in old:
            _remove(line_of(entry).entries, entry.order, _ORDER)
        for entry in new:
            insort(line_of(entry).entries, entry, key=_ORDER)
        if old:
            _remove(self._places[old[0].queue], min(map(_ORDER, old)))
            if not self._places[old[0].queue]:
                del self._places[old[0].queue]
        if new:
            self.waiting[uid] = new
            insort(self._places.setdefault(new[0].queue, []), min(map(_ORDER, new)))
        for line in touched:
            if line.entries:
                self._let_age(line)
            else:
                self._close(line)

    def place_of(self, uid: str) -> int:
        """In its queue, from 1. 0 if it isn't waiting."""
        if not (entries := self.waiting.get(uid)):
            return 0
        return bisect_left(self._places[entries[0].queue], min(map(_ORDER, entries))) + 1

    def depth(self, queue: str) -> int:
        return len(self._places.get(queue, ()))

    def _line(self, demand: Demand, priority: Priority) -> Line:
        queue = self._state.quota.payer(demand.workload.queue)
        key = demand.likeness, priority, queue
        if not (line := self._lines.get(key)):
            line = self._lines[key] = Line(key, queue, priority, Appetite.of(demand))
            self.awake.setdefault(queue, {})[line] = None
            self.crossing.update([queue] if line.appetite.queues != {queue} else ())
            grounds = line.appetite.grounds
            if demand.growth or any(g.terms.policy or any(g.variation) for g in grounds):
                self._ruled[line] = None
        return line

    def _close(self, line: Line) -> None:
        del self._lines[line.key]
        self._stop_watching(line)
        self._for_hope.discard(line)
        _discard(self.awake, line.queue, line)
        self._ruled.pop(line, None)
        self._young.pop(line, None)
        if line.appetite.queues != {line.queue}:
            self.crossing -= Counter([line.queue])

    def _unrank(self, line: Line) -> None:
        if line.order:
            _remove(self.starved[line.queue], line.order, _ORDER)
            line.order = None
            if not self.starved[line.queue]:
                del self.starved[line.queue]

    def _let_age(self, line: Line) -> None:
        created = line.demand.workload.created
        if line.demand.essential and not line.hopeless and self._young.get(line) != created:
            self._young[line] = created
            self._pushes += 1
            heapq.heappush(self._ageing, (created, self._pushes, line))
        if len(self._ageing) > 2 * len(self._young) + 64:
            self._ageing = [item for item in self._ageing if self._young.get(item[2]) == item[0]]
            heapq.heapify(self._ageing)

    def age(self, starved: Callable[[float], bool]) -> None:
        """`starved` says that of work that was created at a time."""
        while self._ageing and starved(self._ageing[0][0]):
            created, _, line = heapq.heappop(self._ageing)
            if self._young.get(line) == created:
                del self._young[line]
                line.order = line.entries[0].order
                insort(self.starved.setdefault(line.queue, []), line, key=_ORDER)

    def is_awake(self, line: Line) -> bool:
        return line in self.awake.get(line.queue, ())

    def wake(self, line: Line) -> None:
        self._stop_watching(line)
        self.awake.setdefault(line.queue, {})[line] = None

    def _stop_watching(self, line: Line) -> None:
        self._for_room.discard(line)
        _discard(self._for_victims, line.priority.value, line)
        for queue in line.appetite.queues:
            _discard(self._for_quota, queue, line)

    def sleep(self, line: Line) -> None:
        _discard(self.awake, line.queue, line)
        demand = line.demand
        short = self._state.quota.shortfall(demand.least)
        if not short:
            self._for_room.add(line, line.appetite)
        if short or not line.appetite.fixed_cost:
            for queue in line.appetite.queues:
                self._for_quota[queue][line] = None
        if line.priority.preempts and demand.essential:
            self._for_victims[line.priority.value][line] = None

    def give_up_on(self, line: Line) -> None:
        """Keep nothing for it until the fleet or other tenants' use of it changes."""
        self._unrank(line)
        self._young.pop(line, None)
        line.hopeless = True
        # It has failed on these as they are now, which may be less than was last seen of them.
        for name in self._state.journal.rooms.since(self._rooms_seen):
            self._for_hope.forget(name)
        self._for_hope.add(line, line.appetite)

    def _give_hope(self, line: Line) -> None:
        if line.hopeless:
            line.hopeless = False
            self._for_hope.discard(line)
            self._let_age(line)

    def outdated(self) -> list[str]:
        """The workloads whose demands a change of the clusters may have altered."""
        return [
            entry.demand.workload.uid
            for line in self._ruled
            if line.demand.growth or any(ground.outdated for ground in line.appetite.grounds)
            for entry in line.entries
        ]

    def taken_from(self, cluster: str) -> None:
        """Work was placed there, so whatever that room gains next is new to the sleepers."""
        self._for_room.look(self._state.members[cluster])

    def rouse(self) -> None:
        """Wake the lines that could use what has changed."""
        state, journal = self._state, self._state.journal
        ruled = journal.rules.since(self._rules_seen)
        for line in self._lines.values() if EVERY in ruled else self._ruled if ruled else ():
            self.wake(line)
            self._give_hope(line)
        for name in ruled:
            self._for_room.forget(name)
            self._for_hope.forget(name)
        for name in dict.fromkeys((*ruled, *journal.rooms.since(self._rooms_seen))):
            if member := state.members.get(name):
                for line in self._for_room.served_by(member):
                    self.wake(line)
                for line in self._for_hope.served_by(member):
                    self._give_hope(line)
        refunded = set(map(state.quota.payer, journal.refunds.since(self._refunds_seen)))
        for name in list(self._for_quota) if refunded else ():
            queue = state.quota.payer(name)
            capped = queue in refunded and state.quota.queues.get(queue, Queue()).capability
            for line in list(self._for_quota.get(name, ())) if capped else ():
                if not state.quota.shortfall(line.demand.least):
                    self.wake(line)
        self._rules_seen, self._rooms_seen = journal.rules.count, journal.rooms.count
        self._refunds_seen = journal.refunds.count

    def sleepers_above(self, priority: int) -> Iterator[Line]:
        """Those that may preempt work of that priority."""
        for value in [value for value in self._for_victims if value > priority]:
            yield from list(self._for_victims[value])


def line_of(entry: Entry) -> Line:
    assert isinstance(entry.likeness, Line)
    return entry.likeness


def _remove(items: list[Any], order: Order, key: Callable[[Any], Order] | None = None) -> None:
    del items[bisect_left(items, order, key=key)]


def _discard(table: dict[T, dict[Line, None]], key: T, line: Line) -> None:
    if key in table:
        table[key].pop(line, None)
        if not table[key]:
            del table[key]
