"""The controller's cycle: follow reports and edits, then give waiting work its turns."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hyperfed_hub.assignments.transaction import Transaction
from hyperfed_hub.cache.pod_admission import ShapeUsers
from hyperfed_hub.cache.state import FleetState, PendingEvents
from hyperfed_hub.lifecycle import reconcile
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.text import seen_from
from hyperfed_hub.placement.ranking import Rankings
from hyperfed_hub.placement.request import find_requests
from hyperfed_hub.policy.catalog import Priority, Queue
from hyperfed_hub.queueing.ordering import Entry
from hyperfed_hub.queueing.pending import PendingQueue, class_of
from hyperfed_hub.scheduler.cycle import Cycle
from hyperfed_hub.scheduler.preemption import Running, find_eviction
from hyperfed_hub.scheduler.reservations import Reservation, reservations_for

HOLD_AFTER = 600.0


class Change(NamedTuple):
    uid: str
    placement: Placement | None
    """None deletes the record."""


class Scheduler:
    """Decisions take effect in `state` at once. Every prefix of the changes is safe to store."""

    def __init__(self, state: FleetState, hold_after: float = HOLD_AFTER) -> None:
        self.state, self.hold_after = state, hold_after
        self.pending = PendingQueue(state)
        self.waiting = self.pending.waiting
        self.preempting: set[str] = set()
        """Workloads whose victims are still leaving. They go first, or others would step in."""
        self.cycles = 0
        self.most_starts: float = math.inf
        """In one cycle. The next goes on from there."""
        self._starts = 0
        self._deferred: dict[str, None] = {}
        self._changes: list[Change] = []
        self._timers: list[tuple[float, str]] = []
        self._wakes: dict[str, float] = {}
        self.rankings = Rankings(state.members)
        self._running = Running(state)
        self._shape_users = ShapeUsers()
        self.arrivals: dict[str, None] = {}
        """Waiting workloads that `questions.Questions` has yet to look at."""
        self._now = 0.0
        self._relief = False
        self._evictions: list[tuple[list[Reservation], dict[str, str]]] = []
        """What the last pass kept for each workload that preempts: nodes, and its queue."""
        self._reserved: Cycle | None = None

    @property
    def reservations(self) -> list[Reservation]:
        return self._reserving().reservations

    @property
    def closed_queues(self) -> dict[str, str]:
        """Queues whose returning quota is kept for one job, and that job."""
        return self._reserving().closed_queues

    def _reserving(self) -> Cycle:
        """Worked out on reading, since a pass looks only for holds that are in someone's way."""
        if self._reserved is None:
            self._reserved = kept = Cycle(self.state, self.pending, self.rankings, self._starved)
            for reservations, closed in self._evictions:
                kept.reserve(reservations)
                kept.closed_queues |= closed
            kept.find_reservations()
        return self._reserved

    def _starved(self, created: float) -> bool:
        return self._now - created >= self.hold_after

    @property
    def next_timer(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def catch_up(self, now: float, most: int) -> list[Change]:
        """Follow the oldest of the touched workloads, and leave all turns to `decide`.

        Those that just run are deferred until `resume`: no turn depends on a look at them.
        """
        state = self.state
        if state.events.rules:
            state.read_clocks(now)
        state.events.selectors.clear()
        for uid in list(itertools.islice(state.events.workloads, most)):
            del state.events.workloads[uid]
            workload, placement = state.workloads.get(uid), state.placements.get(uid)
            if uid not in self.waiting and reconcile.just_runs(workload, placement, state.members):
                self._deferred[uid] = None
                self._running.update(uid)
            else:
                self._follow(uid, now)
        changes, self._changes = self._changes, []
        return changes

    def resume(self, most: int) -> None:
        """Hand some deferred workloads to the next cycle."""
        for _ in range(min(most, len(self._deferred))):
            self.state.touch(self._deferred.popitem()[0])

    def enqueue_new(self, uids: Iterable[str]) -> list[str]:
        """Queue those that have never been placed or reported, which decides nothing."""
        state, members = self.state, self.state.members
        done = []
        for uid in filter(state.events.workloads.__contains__, uids):
            workload = state.workloads.get(uid)
            if workload and reconcile.is_untouched(workload, state.placement(workload), members):
                del state.events.workloads[uid]
                self._enqueue(uid)
                done.append(uid)
        state.events.relief |= bool(done)
        return done

    @property
    def unfinished(self) -> bool:
        """Whether the last cycle has left work for the next."""
        return bool(self._deferred) or self._starts >= self.most_starts

    def decide(self, now: float) -> list[Change]:
        state = self.state
        state.events.relief |= self._starts >= self.most_starts
        self._starts = 0
        while self._timers and self._timers[0][0] <= now:
            due, uid = heapq.heappop(self._timers)
            if self._wakes.get(uid) == due:
                del self._wakes[uid]
                state.touch(uid)
        while state.events:
            if state.events.rules:
                state.read_clocks(now)
            events, state.events = state.events, PendingEvents()
            for uid in events.workloads:
                self._follow(uid, now)
            for uid in self._concerned(events) if events.rules else ():
                self._enqueue(uid)
            self._relief = events.rules or events.relief or state.events.relief
            state.events.relief = False
            if self._starts < self.most_starts:
                self._admit(now)
        changes, self._changes = self._changes, []
        return changes

    def _concerned(self, events: PendingEvents) -> list[str]:
        """Those whose demands or priority the new rules may change, and that weren't followed."""
        uids = [*self.pending.outdated(), *self._shape_users.of(events.shapes)]
        workloads = self.state.workloads
        if events.queues:
            uids += (uid for uid in self.waiting if workloads[uid].queue in events.queues)
        uids += (uid for uid in events.requeued if uid in workloads)
        # A deferred one may have an edit that hasn't been followed, and is queued after that.
        for uid in filter(self._deferred.__contains__, uids):
            self._running.update(uid)
        done = events.workloads, self._deferred
        return [uid for uid in dict.fromkeys(uids) if not any(uid in each for each in done)]

    def _store(self, uid: str, placement: Placement | None) -> None:
        self.state.set_placement(uid, placement)
        self._running.update(uid)
        self._changes.append(Change(uid, placement))

    def _follow(self, uid: str, now: float) -> None:
        state = self.state
        self._deferred.pop(uid, None)
        workload = state.workloads.get(uid)
        before = state.placement(workload) if workload else state.placements.get(uid)
        if before:
            after, wake = reconcile.advance(
                workload, before, state.catalog, state.members, now, state.quota
            )
            if after is not before:
                self._store(uid, after)
            # A timer that fires early costs one look, so only an earlier one replaces it.
            if wake is not None and wake < self._wakes.get(uid, math.inf):
                self._wakes[uid] = wake
                heapq.heappush(self._timers, (wake, uid))
        self._enqueue(uid)

    def _enqueue(self, uid: str) -> None:
        state = self.state
        requests, priority = [], Priority()
        if workload := state.workloads.get(uid):
            placement = state.placement(workload)
            if requests := find_requests(workload, placement, state.catalog, state.members):
                priority = state.catalog.priority(workload)
        else:
            self._wakes.pop(uid, None)
            if len(self._timers) > 2 * len(self._wakes) + 64:
                self._timers = sorted((due, uid) for uid, due in self._wakes.items())
        self.pending.put(uid, requests, priority)
        child_requests = (
            child_request for request in requests for child_request in request.all_children
        )
        self._shape_users.put(
            uid,
            {
                shape
                for child_request in child_requests
                for shape in child_request.candidates.shapes
            },
        )
        self._running.update(uid)
        if uid in self.waiting:
            self.arrivals[uid] = None
        else:
            self.arrivals.pop(uid, None)
            self.preempting.discard(uid)

    def entries(self) -> Iterator[Entry]:
        return (entry for entries in self.waiting.values() for entry in entries)

    def _admit(self, now: float) -> None:
        self.cycles += 1
        self._now, self._reserved, self._evictions = now, None, []
        pending = self.pending
        pending.requeue()
        pending.age(self._starved)
        first = [entry for uid in self.preempting for entry in self.waiting[uid]]
        for entry in first:
            pending.activate(class_of(entry))
        if self._relief and (lowest := self._lowest_priority()) is not None:
            for eq_class in pending.inadmissible_above(lowest):
                if self._running.would_pay(eq_class.request, eq_class.priority.value):
                    pending.activate(eq_class)
        if pending.active:
            cycle = Cycle(self.state, pending, self.rankings, self._starved)
            first.sort(key=lambda entry: entry.order)
            cycle.admit(
                first,
                lambda e: self._place(e, cycle, now) or self._preempt(e, cycle, now),
                lambda: self._starts >= self.most_starts,
            )

    def _lowest_priority(self) -> int | None:
        """Of the work that runs. Room that is being cleared for some is also there to take."""
        clearing = (self.waiting[uid][0].priority.value for uid in self.preempting)
        return min((*self._running.priorities, *clearing), default=None)

    def _place(self, entry: Entry, cycle: Cycle, now: float) -> bool:
        state, workload = self.state, entry.request.workload
        if (planned := cycle.plan(entry.request)) is None:
            return False
        txn = Transaction(state.placement(workload), now)
        txn.carry_out(planned.moves, workload, state.catalog, state.members)
        self._store(workload.uid, txn.result())
        # Only a start is sure to leave less room than the sleepers have seen.
        if not (self._evictions or entry.request.growth):
            for cluster in {move.cluster for move in planned.moves}:
                self.pending.taken_from(cluster)
        self.preempting.discard(workload.uid)
        state.touch(workload.uid)
        self._starts += 1
        return True

    def _preempt(self, entry: Entry, cycle: Cycle, now: float) -> bool:
        state, workload, priority = self.state, entry.request.workload, entry.priority.value
        if not (state.catalog.priorities and entry.priority.preempts and entry.request.essential):
            return False
        eviction, lowest = None, self._lowest_priority()
        outranks = workload.uid in self.preempting or (lowest is not None and lowest < priority)
        if outranks and self._running.would_pay(entry.request, priority):
            if workload.uid in self.preempting:
                # Mostly its victims are just still leaving, and others needn't be listed.
                eviction = find_eviction(state, entry.request, ())
            eviction = eviction or find_eviction(
                state, entry.request, self._running.below(priority)
            )
        # With nobody to remove or wait for, only another job's hold is in its way.
        if eviction is None or not (
            eviction.victims or any(member.leaving for member in state.members.values())
        ):
            self.preempting.discard(workload.uid)
            return False
        reservations = reservations_for(str(workload), eviction.plan, eviction.capacities)
        for victim in eviction.victims:
            txn = Transaction(state.placements[victim.uid], now)
            winner = seen_from(state.workloads[victim.uid].namespace, str(workload))
            text = f"gave way to {winner}, of priority {priority}"
            txn.withdraw(txn.children.values(), "Preempted", text)
            self._store(victim.uid, txn.result())
            state.touch(victim.uid)
        self.preempting.add(workload.uid)
        capped = state.quota.queues.get(entry.queue, Queue()).capability
        closed = {entry.queue: str(workload)} if capped else {}
        self._evictions.append((reservations, closed))
        cycle.reserve(reservations)
        cycle.closed_queues |= closed
        return True
