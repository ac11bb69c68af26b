"""Chooses whole gangs of lower priority whose removal lets a waiting one start."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hyperfed.quantity import is_extended
from hyperfed_hub.demand import Demand
from hyperfed_hub.federation import Federation, charged, claims
from hyperfed_hub.moves import Plan
from hyperfed_hub.planner import plan
from hyperfed_hub.quota import Quota
from hyperfed_hub.room import Room


class Victim(NamedTuple):
    """Sorts from the one that costs least to lose."""

    priority: int
    accelerators: int
    youth: float
    uid: str


class Eviction(NamedTuple):
    victims: list[Victim]
    """Empty if what is already being removed is enough."""
    plan: Plan
    rooms: dict[str, Room]
    """As they will be before the newcomer arrives."""


def candidates(state: Federation, priority: int) -> list[Victim]:
    victims = []
    for uid, placement in state.placements.items():
        workload = state.workloads.get(uid)
        if not workload or placement.outcome or placement.held:
            continue
        own = state.catalog.priority(workload).value
        if own < priority and (queues := charged(placement)):
            size = sum(n for used in queues.values() for r, n in used.items() if is_extended(r))
            victims.append(Victim(own, size, -workload.created, uid))
    return sorted(victims)


def find_eviction(state: Federation, demand: Demand, victims: Sequence[Victim]) -> Eviction | None:
    """As few and as unimportant victims as will do, from one cluster if that is enough."""
    trial = _Trial(state, demand)
    if result := trial.without([]):
        return result
    if not victims or not trial.without(victims):
        return None
    by_cluster = defaultdict(list)
    for victim in victims:
        for cluster in {cluster for (cluster, _), _ in claims(state.placements[victim.uid])}:
            by_cluster[cluster].append(victim)
    local = [found for group in by_cluster.values() if (found := trial.fewest(group))]
    anywhere = trial.fewest(victims)
    return min([*local, *filter(None, [anywhere])], key=_cost)


def _cost(eviction: Eviction) -> tuple[int, int, int]:
    victims = eviction.victims
    return max(v.priority for v in victims), sum(v.accelerators for v in victims), len(victims)


class _Trial:
    def __init__(self, state: Federation, demand: Demand) -> None:
        self.state, self.demand = state, demand

    def without(self, victims: Iterable[Victim]) -> Eviction | None:
        state, victims = self.state, list(victims)
        leaving = defaultdict(
            set, {c: set(m.leaving) for c, m in state.members.items() if m.leaving}
        )
        quota = Quota(state.quota.queues, state.quota.used)
        for victim in victims:
            quota.refund(charged(state.placements[victim.uid]))
            for (cluster, id_), _ in claims(state.placements[victim.uid]):
                leaving[cluster].add(id_)
        rooms = {
            name: member.room_without(leaving[name]) if name in leaving else member.room()
            for name, member in state.members.items()
        }
        result = plan(self.demand, rooms, state.catalog.clusters, quota, only_needed=True)
        return Eviction(victims, result, rooms) if result else None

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
