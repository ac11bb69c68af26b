"""One pass over the waiting work that is awake, and over the starved work that it must not pass."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from hyperfed.kinds.podsets import total_charge
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Proposal
from hyperfed_hub.placement.ranking import Rankings
from hyperfed_hub.placement.request import GangRequest
from hyperfed_hub.policy.catalog import Queue
from hyperfed_hub.queueing.ordering import Entry, Order, merged
from hyperfed_hub.queueing.pending import EquivalenceClass, PendingQueue, class_of
from hyperfed_hub.scheduler.reservations import (
    Reservation,
    apply_reservations,
    reservations_for_starved,
)


class Cycle:
    def __init__(
        self,
        state: FleetState,
        pending: PendingQueue,
        rankings: Rankings,
        starved: Callable[[float], bool],
    ) -> None:
        self._state, self._pending, self._shortlists = state, pending, rankings
        self._is_old = starved
        self.reservations: list[Reservation] = []
        self.closed_queues: dict[str, str] = {}
        self._reserved: dict[str, FreeCapacity] = {}
        """What the holds leave of their clusters."""
        self._starving = False
        self._done: set[str] = set()
        self._over: set[EquivalenceClass] = set()
        self._failed: list[EquivalenceClass] = []
        self._hopeless: list[EquivalenceClass] = []
        self._due: dict[str, int] = {}
        """How many awake lines of each queue are still to have their turns."""

    def _capacities(self, names: Iterable[str]) -> dict[str, FreeCapacity]:
        members, reserved = self._state.members, self._reserved
        return {
            name: reserved.get(name) or members[name].free_capacity()
            for name in names
            if name in members
        }

    def plan(self, request: GangRequest) -> Proposal | None:
        """The caller must carry it out."""
        state = self._state
        if state.quota.shortfall(request.least):
            return None
        for names in self._shortlists.for_placing(request, self._reserved):
            if planned := plan(
                request, self._capacities(names), state.catalog.clusters, state.quota
            ):
                self._reserved |= {
                    c: planned.capacities[c] for c in self._reserved if c in planned.capacities
                }
                return planned
        return None

    def reserve(self, reservations: list[Reservation]) -> None:
        self.reservations += reservations
        self._reserved |= self._capacities(reservation.cluster for reservation in reservations)
        apply_reservations(self._reserved, reservations)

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
        active = self._pending.active
        self._due = {queue: len(pending) for queue, pending in active.items()}
        for entry in self._turns({*active, *self._pending.starved}, placing=True):
            self._take_turn(entry, start if self._pending.is_active(class_of(entry)) else None)
            if not self._due or enough():
                break
        self._finish()

    def find_reservations(self) -> None:
        for entry in self._turns(self._pending.starved, placing=False):
            self._take_turn(entry, None)
        self._finish()

    def _finish(self) -> None:
        for eq_class in self._failed:
            self._pending.mark_inadmissible(eq_class)
        for eq_class in self._hopeless:
            self._pending.give_up_on(eq_class)

    def _starved(self, entry: Entry) -> bool:
        return entry.request.essential and self._is_old(entry.request.workload.created)

    def _turns(self, queues: Iterable[str], *, placing: bool) -> Iterator[Entry]:
        state = self._state
        streams = {queue: self._turns_in(queue, placing) for queue in queues}
        return merged(streams, state.quota, state.total_capacity, self._starved)

    def _turns_in(self, queue: str, placing: bool) -> Iterator[Entry]:
        """The entries of each line until one fails."""
        active = self._pending.active.get(queue, {}) if placing else {}
        starved = (
            eq_class for eq_class in self._pending.starved.get(queue, ()) if eq_class not in active
        )
        heap: list[tuple[Order, int, EquivalenceClass]] = [
            (eq_class.entries[0].order, 0, eq_class) for eq_class in active
        ]
        heapq.heapify(heap)

        def call_starved() -> None:
            if self._may_keep(queue, placing) and (eq_class := next(starved, None)):
                heapq.heappush(heap, (eq_class.entries[0].order, 0, eq_class))

        call_starved()
        while heap and queue not in self.closed_queues:
            _, position, eq_class = heapq.heappop(heap)
            yield eq_class.entries[position]
            if eq_class not in self._over and position + 1 < len(eq_class.entries):
                heapq.heappush(heap, (eq_class.entries[position + 1].order, position + 1, eq_class))
            elif eq_class in active:
                self._due[queue] -= 1
                if not self._due[queue]:
                    del self._due[queue]
            if eq_class not in active and not position:
                call_starved()
            if placing and not self._due:
                return
        self._due.pop(queue, None)

    def _may_keep(self, queue: str, placing: bool) -> bool:
        """Whether another starved line of the queue could get nodes, or quota that matters."""
        if not self._starving or self._pending.crossing[queue]:
            return True
        capped = self._state.quota.queues.get(queue, Queue()).capability
        return bool(capped) and (queue in self._due or not placing)

    def _take_turn(self, entry: Entry, start: Callable[[Entry], bool] | None) -> None:
        uid, eq_class = entry.request.workload.uid, class_of(entry)
        # An entry is out of date once its workload has changed in this pass.
        if uid in self._done or uid in self._state.events.workloads:
            return
        if eq_class in self._over or entry.queue in self.closed_queues:
            return
        if start and start(entry):
            self._done.add(uid)
            return
        self._over.add(eq_class)
        # What fails because of a hold may fit in the next pass, so it stays awake.
        members = self._state.members
        if start and not any(
            eq_class.hint.could_use(c, members[c].free_capacity()) for c in self._reserved
        ):
            self._failed.append(eq_class)
        if self._starved(entry) and not eq_class.hopeless:
            self._keep_for(entry.request, eq_class)

    def _keep_for(self, request: GangRequest, eq_class: EquivalenceClass) -> None:
        """Keep quota for a starved job, or nodes if no other has got any."""
        state = self._state
        shortfall = state.quota.shortfall(request.least)
        if not shortfall and self._starving:
            return
        reservations = (
            [] if shortfall and shortfall.never else self._reservations_for_starved(request)
        )
        if not reservations:
            self._hopeless.append(eq_class)
            return
        if state.quota.queues and len(request.least) == 1:
            # Copies and overrides can cost more than `least`.
            cost = total_charge([reservation.pod_set for reservation in reservations])
            queue = next(iter(request.least))
            shortfall = state.quota.shortfall(defaultdict(Counter, {queue: cost}))
        if not shortfall:
            self.reserve(reservations)
            self._starving = True
        elif not shortfall.never:
            self.closed_queues[shortfall.queue] = str(request.workload)

    def _reservations_for_starved(self, request: GangRequest) -> list[Reservation]:
        for names in self._shortlists.for_reserving(request, self._reserved):
            if reservations := reservations_for_starved(
                self._state, request, self._capacities(names)
            ):
                return reservations
        return []
