"""Runs the scheduler's own cycle for some workloads, on a snapshot that only assumes the result.

Of the work that is waiting already, the preempting, starved and active workloads take part, since
those are the ones that the next real cycle would look at.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.records import Placement
from hyperfed_hub.placement.budget import DEFAULT_LIMIT
from hyperfed_hub.placement.children import lacks_nothing
from hyperfed_hub.placement.missing import find_requests
from hyperfed_hub.placement.verdict import Placed, Preempts, Unschedulable, Verdict
from hyperfed_hub.queueing.hints import QueueingHint
from hyperfed_hub.queueing.ordering import Entry
from hyperfed_hub.queueing.pending import EquivalenceClass, class_of
from hyperfed_hub.scheduler.budgets import LARGEST_LIMIT, Pacer, larger
from hyperfed_hub.scheduler.cycle import Cycle, Queued
from hyperfed_hub.scheduler.reservations import StarvedSearches
from hyperfed_hub.scheduler.schedule import schedule
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_hub.scheduler.snapshot import Snapshot

_ORDER = attrgetter("order")


class DryCycles:
    def __init__(
        self, scheduler: Scheduler, snapshot: Snapshot, planned: dict[str, Workload], pacer: Pacer
    ) -> None:
        """`snapshot.running` must be a copy, since it is kept up to date."""
        self._scheduler, self._pacer = scheduler, pacer
        self._preempting = dict(snapshot.preempting)
        self.snapshot = replace(snapshot, preempting=self._preempting)
        self.victims: defaultdict[str, list[tuple[Workload, Placement]]] = defaultdict(list)
        """Those of each workload, with their records from before the eviction."""
        self.verdicts: dict[str, Unschedulable] = {}
        self._planned = planned
        self._entries: dict[str, list[Entry]] = {}
        self._changed: set[str] = set()
        self._searches = StarvedSearches()
        self._live = live = scheduler.queued(snapshot.now)
        classes = (c for table in (live.active, live.starved) for of in table.values() for c in of)
        first = [entry for uid in self._preempting for entry in scheduler.waiting[uid]]
        self._rivals = [
            _alone(entry)
            for entry in dict.fromkeys([*first, *filter(None, map(self._head, classes))])
            if entry.request.workload.uid not in self._planned
            and not (entry.request.growth and scheduler.is_outdated(entry.request.workload.uid))
        ]
        woken = {c.key for classes in live.active.values() for c in classes}
        self._dormant = {e for e in self._rivals if class_of(e).key not in woken}
        """The entries that get no further try, but may get reservations."""

    def _head(self, eq_class: EquivalenceClass) -> Entry | None:
        others = (e for e in eq_class.entries if e.request.workload.uid not in self._planned)
        return next(others, None)

    def reserved(self) -> Snapshot:
        """Return the snapshot with the live reservations, as a failover sees it."""
        live = self._scheduler.snapshot(self.snapshot.now)
        return self.snapshot.reserve(live.reservations).close(live.closed_queues)

    def run(self) -> Iterator[None]:
        """Yield after each step, so that the caller can do other work in between."""
        again, settled = True, False
        while again:
            for uid, workload in self._planned.items():
                if uid not in self._entries:
                    self._entries[uid] = self._entries_of(workload)
                    yield
            if settled:
                members = self.snapshot.members
                leaving = [(c, id_) for c in members for id_ in members[c].leaving]
                self.snapshot = self.snapshot.without(leaving)
            again = yield from self._cycle(settled)
            settled = True

    def _entries_of(self, workload: Workload) -> list[Entry]:
        snapshot, entries = self.snapshot, []
        priority, queue = snapshot.catalog.priority(workload), snapshot.quota.payer(workload.queue)
        placement = snapshot.placement(workload)
        for request in find_requests(workload, placement, snapshot.catalog, snapshot.reported):
            eq_class = EquivalenceClass(request, queue, priority, QueueingHint.of(request))
            eq_class.entries.append(Entry.of(request, priority, queue, eq_class))
            entries += eq_class.entries
        return entries

    def _cycle(self, settled: bool) -> Generator[None, None, bool]:
        """Return whether another cycle could place more.

        The first cycle is the one that an apply would cause. Later ones are `settled`: they take
        the evicted pods to be gone.
        """
        own = [entry for entries in self._entries.values() for entry in entries]
        rivals = (e for e in self._rivals if e.request.workload.uid not in self._changed)
        entries = sorted([*own, *rivals], key=_ORDER)
        self._searches.begin_cycle(self._pacer)
        cycle = Cycle(
            self.snapshot.unreserved(), self._queued(entries), self._searches, self._commit
        )
        again = False
        for entry in cycle.turns(
            [e for e in entries if e.request.workload.uid in self._preempting]
        ):
            uid = entry.request.workload.uid
            verdict = yield from self._schedule(cycle.snapshot, entry)
            if isinstance(verdict, Unschedulable):
                self.verdicts[uid] = verdict
                self._preempting.pop(uid, None)
                self._dormant.update([entry] if settled else ())
                continue
            self.verdicts.pop(uid, None)
            if isinstance(verdict, Preempts):
                before = cycle.snapshot
                evicted = ((before.workloads[v], before.placements[v]) for v in verdict.victims)
                self.victims[uid] += evicted
                self._preempting[uid] = entry.priority.value
            else:
                self._preempting.pop(uid, None)
            cycle.carry_out(entry, verdict)
            if isinstance(verdict, Placed):
                again |= uid in self._planned and self._wants_more(cycle.snapshot, uid)
            elif settled and verdict.victims:
                # Going on would only have the next preemptors wait for the same victims.
                again = True
                break
            else:
                again |= uid in self._planned and not settled
        self.snapshot = cycle.snapshot
        return again

    def _wants_more(self, snapshot: Snapshot, uid: str) -> bool:
        return not lacks_nothing(self._planned[uid], snapshot.placements[uid])

    def _queued(self, entries: Iterable[Entry]) -> Queued:
        active: defaultdict[str, dict[EquivalenceClass, None]] = defaultdict(dict)
        starved, crossing = defaultdict[str, list[EquivalenceClass]](list), Counter[str]()
        for entry in entries:
            eq_class, request = class_of(entry), entry.request
            if entry not in self._dormant or request.workload.uid in self._preempting:
                active[entry.queue][eq_class] = None
            if request.essential and self._live.is_starved(request.workload.created):
                starved[entry.queue] += [] if eq_class.hopeless else [eq_class]
            crossing[entry.queue] += eq_class.hint.queues != {entry.queue}
        return Queued(active, starved, crossing, self._live.is_starved)

    def _schedule(self, snapshot: Snapshot, entry: Entry) -> Generator[None, None, Verdict]:
        """A planned workload gets the larger budgets at once that the hub would give it later."""
        workload, limit, searches = entry.request.workload, DEFAULT_LIMIT, self._scheduler.asked
        while True:
            yield
            # The request of a waiting workload follows the live fleet, which may have grown.
            for name, spec in self._scheduler.state.catalog.clusters.items():
                snapshot.catalog.clusters.setdefault(name, spec)
            budget = searches.budget(workload, limit, snapshot.now, self._pacer)
            verdict = schedule(snapshot, entry.request, budget, priority=entry.priority)
            searches.charge(workload, budget, snapshot.now)
            ran_out = isinstance(verdict, Unschedulable) and verdict.ran_out and not budget.stopped
            if not ran_out or limit == LARGEST_LIMIT or workload.uid not in self._planned:
                return verdict
            limit = larger(limit)

    def _commit(self, snapshot: Snapshot, placement: Placement) -> Snapshot:
        uid = placement.uid
        snapshot.running.update(uid, snapshot.workloads.get(uid), placement)
        self._entries.pop(uid, None)
        self._changed.add(uid)
        return snapshot.assume(placement)


def _alone(entry: Entry) -> Entry:
    """Copy an entry into a class of its own, which the live queue can't change."""
    eq_class = replace(class_of(entry), entries=[])
    eq_class.entries.append(replace(entry, equivalence_key=eq_class))
    return eq_class.entries[0]
