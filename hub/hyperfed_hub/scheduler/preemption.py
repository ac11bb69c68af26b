"""Chooses whole gangs of lower priority whose removal lets a waiting one start."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from hyperfed.quantity import accelerators_among
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.cache.state import FleetState, assumed_pods, freed_without
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.model.usage import Usage
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Proposal
from hyperfed_hub.placement.ranking import depends_on_capacity_alone
from hyperfed_hub.placement.request import GangRequest
from hyperfed_hub.queueing.hints import QueueingHint

_CLUSTERS_COMPARED = 16


class Victim(NamedTuple):
    """Sorts from the one that costs least to lose."""

    priority: int
    accelerators: int
    youth: float
    uid: str


class Eviction(NamedTuple):
    victims: list[Victim]
    """Empty if what is already being removed is enough."""
    plan: Proposal
    capacities: dict[str, FreeCapacity]
    """As they will be before the newcomer arrives."""


def _victim(state: FleetState, uid: str) -> tuple[Victim, Usage] | None:
    workload, placement = state.workloads.get(uid), state.placements.get(uid)
    if not (workload and placement) or placement.outcome or placement.held:
        return None
    if not (queues := freed_without(placement)):
        return None
    size = sum(used[name] for used in queues.values() for name in accelerators_among(used))
    return Victim(state.catalog.priority(workload).value, size, -workload.created, uid), queues


def candidates(state: FleetState, priority: int) -> list[Victim]:
    found = filter(None, (_victim(state, uid) for uid in state.placements))
    return sorted(victim for victim, _ in found if victim.priority < priority)


class Running:
    """The work that could be preempted, by priority. It is empty while there are no classes."""

    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._known: dict[str, tuple[Victim, Usage]] = {}
        self._levels: dict[int, tuple[dict[str, Victim], Quota]] = {}

    def update(self, uid: str) -> None:
        if known := self._known.pop(uid, None):
            victims, quota = self._levels[known[0].priority]
            del victims[uid]
            quota.refund(known[1])
            if not victims:
                del self._levels[known[0].priority]
        if self._state.catalog.priorities and (known := _victim(self._state, uid)):
            self._known[uid] = victim, queues = known
            victims, quota = self._levels.setdefault(victim.priority, ({}, Quota({})))
            victims[uid] = victim
            quota.charge(queues)

    @property
    def priorities(self) -> Iterable[int]:
        return self._levels

    def below(self, priority: int) -> list[Victim]:
        levels = (victims for value, (victims, _) in self._levels.items() if value < priority)
        return sorted(victim for victims in levels for victim in victims.values())

    def would_pay(self, request: GangRequest, priority: int) -> bool:
        """Whether its quota would do without all the work of lower priority."""
        own = self._state.quota
        if not own.shortfall(request.least):
            return True
        quota = Quota(own.queues, own.used)
        for value, (_, level) in self._levels.items():
            if value < priority:
                quota.refund(level.used)
        return not quota.shortfall(request.least)


def find_eviction(
    state: FleetState, request: GangRequest, victims: Sequence[Victim]
) -> Eviction | None:
    """As few and as unimportant victims as will do, from one cluster if that is enough."""
    trial = _Trial(state, request)
    if result := trial.without([]):
        return result
    for some in _selections(state, request, victims):
        if trial.without(some):
            groups = islice(_by_cluster(state, some).values(), _CLUSTERS_COMPARED)
            found = map(trial.fewest, (*groups, some))
            return min(filter(None, found), key=_cost)
    return None


def _by_cluster(state: FleetState, victims: Iterable[Victim]) -> dict[str, list[Victim]]:
    by_cluster = defaultdict(list)
    for victim in victims:
        children = state.placements[victim.uid].children.values()
        for cluster in {child.cluster: None for child in children if child.uses_capacity}:
            by_cluster[cluster].append(victim)
    return by_cluster


def _selections(
    state: FleetState, request: GangRequest, victims: Sequence[Victim]
) -> Iterator[Sequence[Victim]]:
    """In a large fleet, those of ever more clusters, starting where the cheapest are."""
    large = len(state.members) > _CLUSTERS_COMPARED
    for priority in sorted({victim.priority for victim in victims}) if large else ():
        cheap = (victim for victim in victims if victim.priority <= priority)
        by_cluster = _by_cluster(state, cheap)
        usable = {name for child_request in request.all_children for name in child_request.options}
        groups = [group for name, group in by_cluster.items() if name in usable]
        count = _CLUSTERS_COMPARED
        while groups:
            yield sorted({victim for group in groups[:count] for victim in group})
            if count >= len(groups):
                break
            count *= 4
    if victims:
        yield victims


def _cost(eviction: Eviction) -> tuple[int, int, int]:
    victims = eviction.victims
    return max(v.priority for v in victims), sum(v.accelerators for v in victims), len(victims)


class _Trial:
    def __init__(self, state: FleetState, request: GangRequest) -> None:
        self.state, self.request = state, request
        capacities = {
            name: member.capacity_without(member.leaving)
            if member.leaving
            else member.free_capacity()
            for name, member in state.members.items()
        }
        if depends_on_capacity_alone(request):
            hint = QueueingHint.of(request)
            capacities = {
                name: capacity
                for name, capacity in capacities.items()
                if hint.could_use(name, capacity)
            }
        self._capacities = capacities

    def without(self, victims: Iterable[Victim]) -> Eviction | None:
        state, victims = self.state, list(victims)
        leaving: defaultdict[str, set[AttemptId]] = defaultdict(set)
        quota = Quota(state.quota.queues, state.quota.used)
        for victim in victims:
            quota.refund(freed_without(state.placements[victim.uid]))
            for (cluster, id_), _ in assumed_pods(state.placements[victim.uid]):
                leaving[cluster].add(id_)
        capacities = self._capacities | {
            name: member.capacity_without(ids | member.leaving)
            for name, ids in leaving.items()
            if (member := state.members.get(name))
        }
        result = plan(self.request, capacities, state.catalog.clusters, quota, only_needed=True)
        return Eviction(victims, result, capacities) if result else None

    def fewest(self, victims: Sequence[Victim]) -> Eviction | None:
        """Start from all, and spare the dearest ones that the newcomer can do without."""
        best = self.without(victims)
        runs = [list(victims)] if best else []
        # Runs of victims are spared at once, so the work grows with those that can't be.
        while best and runs:
            run = runs.pop()
            spared = set(run)
            if lighter := self.without(v for v in best.victims if v not in spared):
                best = lighter
            elif len(run) > 1:
                runs += [run[: len(run) // 2], run[len(run) // 2 :]]
        return best
