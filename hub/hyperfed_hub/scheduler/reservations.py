"""Reserves nodes for a waiting job as they come free, so that smaller jobs can't pass it for ever.

A job gets reservations once it has waited long (it is then called starved), and while the victims
of its preemption leave.
"""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hyperfed.kinds.workload import Workload
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.placement.budget import DEFAULT_LIMIT
from hyperfed_hub.placement.proposal import Proposal
from hyperfed_hub.placement.verdict import Placed, Unschedulable
from hyperfed_hub.queueing.ordering import Entry
from hyperfed_hub.queueing.pending import EquivalenceClass, class_of
from hyperfed_hub.scheduler.budgets import UNHURRIED, NamespaceShares, Pacer
from hyperfed_hub.scheduler.schedule import schedule
from hyperfed_hub.scheduler.snapshot import Reservation, Snapshot, View

_REUSE_SECONDS = 30.0


def reservations_for(
    workload: Workload, proposal: Proposal, later: Mapping[str, FreeCapacity]
) -> list[Reservation]:
    return [
        Reservation(str(workload), move.cluster, pod_set, later[move.cluster])
        for move in proposal.moves
        for pod_set in move.template.pod_sets(move.group.object_name(move.position))
        if pod_set.pods and not move.paused
    ]


class _Found(NamedTuple):
    uid: str
    at: float
    reservations: list[Reservation] | None


class StarvedSearches:
    """Finds the nodes to reserve for starved jobs. Every cycle asks, so costly answers are kept."""

    def __init__(self) -> None:
        self._shares, self._pacer = NamespaceShares(), UNHURRIED
        self._costly = WeakKeyDictionary[EquivalenceClass, _Found]()

    def begin_cycle(self, pacer: Pacer) -> None:
        self._shares.begin_cycle()
        self._pacer = pacer

    def find(self, snapshot: Snapshot, entry: Entry) -> list[Reservation] | None:
        """Return where the job would go if the hub's other work ended, or None if that is unknown.

        The list is empty if it wouldn't fit even then. Other tenants' pods may never end, so
        nothing is reserved for a job that they keep out.
        """
        workload, eq_class, now = entry.request.workload, class_of(entry), snapshot.now
        last = self._costly.get(eq_class)
        if last and last.uid != workload.uid:
            last = None
        recent = last and now < last.at + _REUSE_SECONDS
        if last and recent and all(map(snapshot.applies, last.reservations or ())):
            return last.reservations
        if not (budget := self._shares.grant(workload, DEFAULT_LIMIT, now, self._pacer)):
            return last.reservations if last else None
        vacated = snapshot.viewing(View.VACATED)
        verdict = schedule(vacated, entry.request, budget)
        self._shares.charge(workload, budget, now)
        found = last.reservations if last else None
        if isinstance(verdict, Placed):
            later = vacated.capacities(move.cluster for move in verdict.proposal.moves)
            found = reservations_for(workload, verdict.proposal, later)
        elif isinstance(verdict, Unschedulable) and not verdict.ran_out:
            found = []
        if budget.costly and not budget.trial and found != []:
            self._costly[eq_class] = _Found(workload.uid, now, found)
        return found
