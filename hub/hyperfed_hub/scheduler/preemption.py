"""Chooses running gangs of lower priority to evict, so that a waiting gang can start.

As in kube-scheduler, it plans without all the candidates, and then spares as many as it can.
A gang is always evicted whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.quota import QuotaTree
from hyperfed_hub.cache.state import assumed_pods, freed_without
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.model.usage import Usage
from hyperfed_hub.placement.budget import Budget
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Proposal, added_usage
from hyperfed_hub.placement.ranking import depends_on_capacity_alone
from hyperfed_hub.placement.request import GangRequest
from hyperfed_hub.placement.size_choice import choice_among
from hyperfed_hub.queueing.hints import QueueingHint
from hyperfed_hub.scheduler.domain_victims import by_domain
from hyperfed_hub.scheduler.reprieve import Reprieve
from hyperfed_hub.scheduler.running import Victim
from hyperfed_hub.scheduler.snapshot import Snapshot

_CLUSTERS_COMPARED = 16
_DOMAINS_COMPARED = 4
_FREE_TRIALS = 16
_VICTIM_COST = 10
"""The units of budget for taking one victim out of its cluster's usage."""


class Eviction(NamedTuple):
    victims: list[Victim]
    """Empty if what is already being removed is enough."""
    plan: Proposal
    capacities: dict[str, FreeCapacity]
    """As they will be once the victims are gone."""


def find_eviction(
    snapshot: Snapshot,
    request: GangRequest,
    victims: Sequence[Victim],
    budget: Budget | None = None,
) -> Eviction | None:
    """Choose as few and as unimportant victims as will do, from one cluster if that is enough.

    `victims` are sorted. After None, `budget.ran_out` tells whether more work might have helped.
    """
    budget = budget or Budget()
    trials = _Trials(snapshot, request, budget)
    if result := trials.without([]):
        return result
    selections = budget.ration(_selections(snapshot, request, victims), free=_FREE_TRIALS)
    for some in chain(selections, [victims] if victims else ()):
        if whole := trials.without(some):
            by_cluster = dict(islice(_by_cluster(snapshot, some).items(), _CLUSTERS_COMPARED))
            groups = by_cluster.values()
            local = (trials.without(group) for group in groups if len(group) < len(some))
            racks = sorted(by_domain(snapshot, request, by_cluster), key=_cost_of)
            in_one = filter(None, map(trials.without, budget.ration(racks, free=_FREE_TRIALS)))
            found = chain(islice(in_one, _DOMAINS_COMPARED), filter(None, local), [whole])
            fewest = map(trials.fewest, found)
            return min(
                fewest, key=lambda each: (_cost_of(each.victims), trials.gpus.rank(each.plan))
            )
    return None


def _by_cluster(snapshot: Snapshot, victims: Iterable[Victim]) -> dict[str, list[Victim]]:
    by_cluster = defaultdict(list)
    for victim in victims:
        children = snapshot.placements[victim.uid].children.values()
        for cluster in {child.cluster: None for child in children if child.uses_capacity}:
            by_cluster[cluster].append(victim)
    return by_cluster


def _selections(
    snapshot: Snapshot, request: GangRequest, victims: Sequence[Victim]
) -> Iterator[Sequence[Victim]]:
    """In a large fleet, yield the victims of more and more clusters, the cheapest first."""
    large = len(snapshot.members) > _CLUSTERS_COMPARED
    for priority in sorted({victim.priority for victim in victims}) if large else ():
        cheap = (victim for victim in victims if victim.priority <= priority)
        by_cluster = _by_cluster(snapshot, cheap)
        children = (child for each in request.each_size for child in each.all_children)
        usable = {name for child in children for name in child.options}
        groups = [group for name, group in by_cluster.items() if name in usable]
        count = _CLUSTERS_COMPARED
        while groups:
            yield sorted({victim for group in groups[:count] for victim in group})
            if count >= len(groups):
                break
            count *= 4


def _cost_of(victims: Sequence[Victim]) -> tuple[int, int, int]:
    return max(v.priority for v in victims), sum(v.accelerators for v in victims), len(victims)


class _Footprint(NamedTuple):
    attempts: Mapping[str, list[AttemptId]]
    """By cluster."""
    usage: Usage


class _Trials:
    """Plans one gang as if some victims were gone."""

    def __init__(self, snapshot: Snapshot, request: GangRequest, budget: Budget) -> None:
        self.snapshot, self.request, self.budget = snapshot, request, budget
        self.gpus = choice_among(request.each_size, snapshot.reported)
        self._footprints: dict[str, _Footprint] = {}
        self._capped = any(queue.capability for queue in snapshot.quota.queues.values())
        capacities = {
            name: member.capacity_without(member.leaving)
            if member.leaving
            else member.free_capacity()
            for name, member in snapshot.members.items()
        }
        if depends_on_capacity_alone(request):
            hint = QueueingHint.of(request)
            capacities = {
                name: capacity
                for name, capacity in capacities.items()
                if hint.could_use(name, capacity)
            }
        self._capacities = capacities

    def _footprint(self, victim: Victim) -> _Footprint:
        if not (known := self._footprints.get(victim.uid)):
            placement, attempts = self.snapshot.placements[victim.uid], defaultdict(list)
            for (cluster, id_), _ in assumed_pods(placement):
                attempts[cluster].append(id_)
            known = self._footprints[victim.uid] = _Footprint(attempts, freed_without(placement))
        return known

    def _quota_without(self, victims: Iterable[Victim]) -> QuotaTree:
        quota = QuotaTree(self.snapshot.quota.queues, self.snapshot.quota.used)
        freed: Usage = defaultdict(Counter)
        for victim in victims if self._capped else ():
            for queue, amounts in self._footprint(victim).usage.items():
                freed[queue].update(amounts)
        quota.refund(freed)
        return quota

    def without(self, victims: Iterable[Victim]) -> Eviction | None:
        snapshot, victims = self.snapshot, list(victims)
        self.budget.spend(_VICTIM_COST * len(victims) + len(self._capacities))
        leaving: defaultdict[str, set[AttemptId]] = defaultdict(set)
        for victim in victims:
            for cluster, ids in self._footprint(victim).attempts.items():
                leaving[cluster].update(ids)
        capacities = self._capacities | {
            name: member.capacity_without(ids | member.leaving)
            for name, ids in leaving.items()
            if (member := snapshot.members.get(name))
        }
        clusters, quota = snapshot.catalog.clusters, self._quota_without(victims)
        result = self.gpus.first(
            lambda typed: plan(
                typed, capacities, clusters, quota, only_needed=True, budget=self.budget
            ),
            self.budget,
        )
        return Eviction(victims, result, capacities) if result else None

    def fewest(self, eviction: Eviction) -> Eviction:
        """Spare the victims that the preemptor can do without, the most valuable first.

        Planning for each victim is quadratic. So that decides only the first few that must go,
        which also settles the preemptor's clusters. `Reprieve` predicts the rest, and a further
        plan confirms it.
        """
        eviction, undecided = self._spare(eviction, eviction.victims)
        if undecided:
            eviction, _ = self._spare(eviction, self._likely_spared(eviction, undecided))
        return eviction

    def _spare(self, best: Eviction, victims: list[Victim]) -> tuple[Eviction, list[Victim]]:
        """Try to spare all of `victims`, or else each half. Also returns those left undecided."""
        runs = [victims] if victims else []
        # A bisection reaches the first victim that must go within two trials for each halving.
        free = _FREE_TRIALS + 2 * len(victims).bit_length()
        for _ in self.budget.ration(iter(runs.__len__, 0), free=free):
            run = runs.pop()
            spared = set(run)
            if lighter := self.without(v for v in best.victims if v not in spared):
                best = lighter
            elif len(run) > 1:
                runs += [run[: len(run) // 2], run[len(run) // 2 :]]
        return best, [victim for run in runs for victim in run]

    def _likely_spared(self, eviction: Eviction, victims: list[Victim]) -> list[Victim]:
        self.budget.spend(10 * _VICTIM_COST * len(victims))
        nodes = Reprieve(self.snapshot.members, eviction.capacities, eviction.plan.moves)
        quota, wanted = self._quota_without(eviction.victims), added_usage(eviction.plan.moves)
        spared = []
        for victim in reversed(victims):
            attempts, usage = self._footprint(victim)
            quota.charge(usage)
            if not quota.shortfall(wanted) and nodes.put_back(attempts):
                spared.append(victim)
            else:
                quota.refund(usage)
        return spared[::-1]
