"""One pass over the waiting work that is awake, and over the starved work that it must not pass."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from hyperfed.kinds.podsets import total_charge
from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.cache.state import Federation
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Plan
from hyperfed_hub.placement.ranking import Shortlists
from hyperfed_hub.placement.request import Demand
from hyperfed_hub.policy.catalog import Queue
from hyperfed_hub.queueing.ordering import Entry, Order, merged
from hyperfed_hub.queueing.pending import Line, Lines, line_of
from hyperfed_hub.scheduler.reservations import Hold, apply_holds, starvation_holds


class Pass:
    def __init__(
        self,
        state: Federation,
        lines: Lines,
        shortlists: Shortlists,
        starved: Callable[[float], bool],
    ) -> None:
        self._state, self._lines, self._shortlists = state, lines, shortlists
        self._is_old = starved
        self.holds: list[Hold] = []
        self.closed_queues: dict[str, str] = {}
        self._held: dict[str, Room] = {}
        """What the holds leave of their clusters."""
        self._starving = False
        self._done: set[str] = set()
        self._over: set[Line] = set()
        self._failed: list[Line] = []
        self._hopeless: list[Line] = []
        self._due: dict[str, int] = {}
        """How many awake lines of each queue are still to have their turns."""

    def _rooms(self, names: Iterable[str]) -> dict[str, Room]:
        members, held = self._state.members, self._held
        return {name: held.get(name) or members[name].room() for name in names if name in members}

    def plan(self, demand: Demand) -> Plan | None:
        """The caller must carry it out."""
        state = self._state
        if state.quota.shortfall(demand.least):
            return None
        for names in self._shortlists.for_placing(demand, self._held):
            if planned := plan(demand, self._rooms(names), state.catalog.clusters, state.quota):
                self._held |= {c: planned.rooms[c] for c in self._held if c in planned.rooms}
                return planned
        return None

    def hold(self, holds: list[Hold]) -> None:
        self.holds += holds
        self._held |= self._rooms(hold.cluster for hold in holds)
        apply_holds(self._held, holds)

    def admit(
        self,
        first: Iterable[Entry],
        start: Callable[[Entry], bool],
        enough: Callable[[], bool] = bool,
    ) -> None:
        """It ends with the last line that is awake, so it may not have found all holds.

        If it ends sooner for having started `enough`, the lines that are still due stay awake.
        """
        for entry in first:
            self._take_turn(entry, start)
        awake = self._lines.awake
        self._due = {queue: len(lines) for queue, lines in awake.items()}
        for entry in self._turns({*awake, *self._lines.starved}, placing=True):
            self._take_turn(entry, start if self._lines.is_awake(line_of(entry)) else None)
            if not self._due or enough():
                break
        self._finish()

    def find_holds(self) -> None:
        for entry in self._turns(self._lines.starved, placing=False):
            self._take_turn(entry, None)
        self._finish()

    def _finish(self) -> None:
        for line in self._failed:
            self._lines.sleep(line)
        for line in self._hopeless:
            self._lines.give_up_on(line)

    def _starved(self, entry: Entry) -> bool:
        return entry.demand.essential and self._is_old(entry.demand.workload.created)

    def _turns(self, queues: Iterable[str], *, placing: bool) -> Iterator[Entry]:
        state = self._state
        streams = {queue: self._turns_in(queue, placing) for queue in queues}
        return merged(streams, state.quota, state.capacity, self._starved)

    def _turns_in(self, queue: str, placing: bool) -> Iterator[Entry]:
        """The entries of each line until one fails."""
        awake = self._lines.awake.get(queue, {}) if placing else {}
        starved = (line for line in self._lines.starved.get(queue, ()) if line not in awake)
        heap: list[tuple[Order, int, Line]] = [(line.entries[0].order, 0, line) for line in awake]
        heapq.heapify(heap)

        def call_starved() -> None:
            if self._may_keep(queue, placing) and (line := next(starved, None)):
                heapq.heappush(heap, (line.entries[0].order, 0, line))

        call_starved()
        while heap and queue not in self.closed_queues:
            _, position, line = heapq.heappop(heap)
            yield line.entries[position]
            if line not in self._over and position + 1 < len(line.entries):
                heapq.heappush(heap, (line.entries[position + 1].order, position + 1, line))
            elif line in awake:
                self._due[queue] -= 1
                if not self._due[queue]:
                    del self._due[queue]
            if line not in awake and not position:
                call_starved()
            if placing and not self._due:
                return
        self._due.pop(queue, None)

    def _may_keep(self, queue: str, placing: bool) -> bool:
        """Whether another starved line of the queue could get nodes, or quota that matters."""
        if not self._starving or self._lines.crossing[queue]:
            return True
        capped = self._state.quota.queues.get(queue, Queue()).capability
        return bool(capped) and (queue in self._due or not placing)

    def _take_turn(self, entry: Entry, start: Callable[[Entry], bool] | None) -> None:
        uid, line = entry.demand.workload.uid, line_of(entry)
        # An entry is out of date once its workload has changed in this pass.
        if uid in self._done or uid in self._state.news.workloads:
            return
        if line in self._over or entry.queue in self.closed_queues:
            return
        if start and start(entry):
            self._done.add(uid)
            return
        self._over.add(line)
        # What fails because of a hold may fit in the next pass, so it stays awake.
        members = self._state.members
        if start and not any(line.appetite.could_use(c, members[c].room()) for c in self._held):
            self._failed.append(line)
        if self._starved(entry) and not line.hopeless:
            self._keep_for(entry.demand, line)

    def _keep_for(self, demand: Demand, line: Line) -> None:
        """Keep quota for a starved job, or nodes if no other has got any."""
        state = self._state
        shortfall = state.quota.shortfall(demand.least)
        if not shortfall and self._starving:
            return
        holds = [] if shortfall and shortfall.never else self._starvation_holds(demand)
        if not holds:
            self._hopeless.append(line)
            return
        if state.quota.queues and len(demand.least) == 1:
            # Copies and overrides can cost more than `least`.
            cost = total_charge([hold.pod_set for hold in holds])
            queue = next(iter(demand.least))
            shortfall = state.quota.shortfall(defaultdict(Counter, {queue: cost}))
        if not shortfall:
            self.hold(holds)
            self._starving = True
        elif not shortfall.never:
            self.closed_queues[shortfall.queue] = str(demand.workload)

    def _starvation_holds(self, demand: Demand) -> list[Hold]:
        for names in self._shortlists.for_holding(demand, self._held):
            if holds := starvation_holds(self._state, demand, self._rooms(names)):
                return holds
        return []
