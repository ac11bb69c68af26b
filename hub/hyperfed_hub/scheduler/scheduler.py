"""The controller's cycle: follow reports and edits, then give waiting work its turns."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hyperfed_hub.assignments.transaction import Draft
from hyperfed_hub.cache.pod_admission import ShapeUsers
from hyperfed_hub.cache.state import Federation, News
from hyperfed_hub.lifecycle import reconcile
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.text import seen_from
from hyperfed_hub.placement.ranking import Shortlists
from hyperfed_hub.placement.request import find_demands
from hyperfed_hub.policy.catalog import Priority, Queue
from hyperfed_hub.queueing.ordering import Entry
from hyperfed_hub.queueing.pending import Lines, line_of
from hyperfed_hub.scheduler.cycle import Pass
from hyperfed_hub.scheduler.preemption import Running, find_eviction
from hyperfed_hub.scheduler.reservations import Hold, holds_for

HOLD_AFTER = 600.0


class Change(NamedTuple):
    uid: str
    placement: Placement | None
    """None deletes the record."""


class Scheduler:
    """Decisions take effect in `state` at once. Every prefix of the changes is safe to store."""

    def __init__(self, state: Federation, hold_after: float = HOLD_AFTER) -> None:
        self.state, self.hold_after = state, hold_after
        self.lines = Lines(state)
        self.waiting = self.lines.waiting
        self.preempting: set[str] = set()
        """Workloads whose victims are still leaving. They go first, or others would step in."""
        self.passes = 0
        self.most_starts: float = math.inf
        """In one cycle. The next goes on from there."""
        self._starts = 0
        self._deferred: dict[str, None] = {}
        self._changes: list[Change] = []
        self._timers: list[tuple[float, str]] = []
        self._wakes: dict[str, float] = {}
        self.shortlists = Shortlists(state.members)
        self._running = Running(state)
        self._shape_users = ShapeUsers()
        self.arrivals: dict[str, None] = {}
        """Waiting workloads that `questions.Questions` has yet to look at."""
        self._now = 0.0
        self._relief = False
        self._evictions: list[tuple[list[Hold], dict[str, str]]] = []
        """What the last pass kept for each workload that preempts: nodes, and its queue."""
        self._kept: Pass | None = None

    @property
    def holds(self) -> list[Hold]:
        return self._keeping().holds

    @property
    def closed_queues(self) -> dict[str, str]:
        """Queues whose returning quota is kept for one job, and that job."""
        return self._keeping().closed_queues

    def _keeping(self) -> Pass:
        """Worked out on reading, since a pass looks only for holds that are in someone's way."""
        if self._kept is None:
            self._kept = kept = Pass(self.state, self.lines, self.shortlists, self._starved)
            for holds, closed in self._evictions:
                kept.hold(holds)
                kept.closed_queues |= closed
            kept.find_holds()
        return self._kept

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
        if state.news.rules:
            state.read_clocks(now)
        for uid in list(itertools.islice(state.news.workloads, most)):
            del state.news.workloads[uid]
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

    def line_up(self, uids: Iterable[str]) -> list[str]:
        """Queue those that have never been placed or reported, which decides nothing."""
        state, members = self.state, self.state.members
        done = []
        for uid in filter(state.news.workloads.__contains__, uids):
            workload = state.workloads.get(uid)
            if workload and reconcile.is_untouched(workload, state.placement(workload), members):
                del state.news.workloads[uid]
                self._enqueue(uid)
                done.append(uid)
        state.news.relief |= bool(done)
        return done

    @property
    def unfinished(self) -> bool:
        """Whether the last cycle has left work for the next."""
        return bool(self._deferred) or self._starts >= self.most_starts

    def decide(self, now: float) -> list[Change]:
        state = self.state
        state.news.relief |= self._starts >= self.most_starts
        self._starts = 0
        while self._timers and self._timers[0][0] <= now:
            due, uid = heapq.heappop(self._timers)
            if self._wakes.get(uid) == due:
                del self._wakes[uid]
                state.touch(uid)
        while state.news:
            if state.news.rules:
                state.read_clocks(now)
            news, state.news = state.news, News()
            for uid in news.workloads:
                self._follow(uid, now)
            for uid in self._concerned(news) if news.rules else ():
                self._enqueue(uid)
            self._relief = news.rules or news.relief or state.news.relief
            state.news.relief = False
            if self._starts < self.most_starts:
                self._admit(now)
        changes, self._changes = self._changes, []
        return changes

    def _concerned(self, news: News) -> list[str]:
        """Those whose demands or priority the new rules may change, and that weren't followed."""
        uids = [*self.lines.outdated(), *self._shape_users.of(news.shapes)]
        workloads = self.state.workloads
        if news.queues:
            uids += (uid for uid in self.waiting if workloads[uid].queue in news.queues)
        if spaces := news.reordered:
            uids += (
                workloads
                if "" in spaces
                else (uid for uid in self.waiting if workloads[uid].namespace in spaces)
            )
        # A deferred one may have an edit that hasn't been followed, and is queued after that.
        for uid in filter(self._deferred.__contains__, uids):
            self._running.update(uid)
        done = news.workloads, self._deferred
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
        demands, priority = [], Priority()
        if workload := state.workloads.get(uid):
            placement = state.placement(workload)
            if demands := find_demands(workload, placement, state.catalog, state.members):
                priority = state.catalog.priority(workload)
        else:
            self._wakes.pop(uid, None)
            if len(self._timers) > 2 * len(self._wakes) + 64:
                self._timers = sorted((due, uid) for uid, due in self._wakes.items())
        self.lines.put(uid, demands, priority)
        wants = (want for demand in demands for want in demand.wholes)
        self._shape_users.put(uid, {shape for want in wants for shape in want.sites.shapes})
        self._running.update(uid)
        if uid in self.waiting:
            self.arrivals[uid] = None
        else:
            self.arrivals.pop(uid, None)
            self.preempting.discard(uid)

    def entries(self) -> Iterator[Entry]:
        return (entry for entries in self.waiting.values() for entry in entries)

    def _admit(self, now: float) -> None:
        self.passes += 1
        self._now, self._kept, self._evictions = now, None, []
        lines = self.lines
        lines.rouse()
        lines.age(self._starved)
        first = [entry for uid in self.preempting for entry in self.waiting[uid]]
        for entry in first:
            lines.wake(line_of(entry))
        if self._relief and (lowest := self._lowest_priority()) is not None:
            for line in lines.sleepers_above(lowest):
                if self._running.would_pay(line.demand, line.priority.value):
                    lines.wake(line)
        if lines.awake:
            turn = Pass(self.state, lines, self.shortlists, self._starved)
            first.sort(key=lambda entry: entry.order)
            turn.admit(
                first,
                lambda e: self._place(e, turn, now) or self._preempt(e, turn, now),
                lambda: self._starts >= self.most_starts,
            )

    def _lowest_priority(self) -> int | None:
        """Of the work that runs. Room that is being cleared for some is also there to take."""
        clearing = (self.waiting[uid][0].priority.value for uid in self.preempting)
        return min((*self._running.priorities, *clearing), default=None)

    def _place(self, entry: Entry, turn: Pass, now: float) -> bool:
        state, workload = self.state, entry.demand.workload
        if (planned := turn.plan(entry.demand)) is None:
            return False
        draft = Draft(state.placement(workload), now)
        draft.carry_out(planned.moves, workload, state.catalog, state.members)
        self._store(workload.uid, draft.result())
        # Only a start is sure to leave less room than the sleepers have seen.
        if not (self._evictions or entry.demand.growth):
            for cluster in {move.cluster for move in planned.moves}:
                self.lines.taken_from(cluster)
        self.preempting.discard(workload.uid)
        state.touch(workload.uid)
        self._starts += 1
        return True

    def _preempt(self, entry: Entry, turn: Pass, now: float) -> bool:
        state, workload, priority = self.state, entry.demand.workload, entry.priority.value
        if not (state.catalog.priorities and entry.priority.preempts and entry.demand.essential):
            return False
        eviction, lowest = None, self._lowest_priority()
        outranks = workload.uid in self.preempting or (lowest is not None and lowest < priority)
        if outranks and self._running.would_pay(entry.demand, priority):
            if workload.uid in self.preempting:
                # Mostly its victims are just still leaving, and others needn't be listed.
                eviction = find_eviction(state, entry.demand, ())
            eviction = eviction or find_eviction(state, entry.demand, self._running.below(priority))
        # With nobody to remove or wait for, only another job's hold is in its way.
        if eviction is None or not (
            eviction.victims or any(member.leaving for member in state.members.values())
        ):
            self.preempting.discard(workload.uid)
            return False
        holds = holds_for(str(workload), eviction.plan, eviction.rooms)
        for victim in eviction.victims:
            draft = Draft(state.placements[victim.uid], now)
            winner = seen_from(state.workloads[victim.uid].namespace, str(workload))
            text = f"gave way to {winner}, of priority {priority}"
            draft.withdraw(draft.children.values(), "Preempted", text)
            self._store(victim.uid, draft.result())
            state.touch(victim.uid)
        self.preempting.add(workload.uid)
        capped = state.quota.queues.get(entry.queue, Queue()).capability
        closed = {entry.queue: str(workload)} if capped else {}
        self._evictions.append((holds, closed))
        turn.hold(holds)
        turn.closed_queues |= closed
        return True
