"""Indexes running workloads by priority, so that a preemption needn't look at all of them."""

from collections.abc import Iterable
from typing import NamedTuple

from hyperfed.kinds.workload import Workload
from hyperfed.sharing.units import accelerators_charged
from hyperfed_hub.cache.quota import QuotaTree
from hyperfed_hub.cache.state import freed_without
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.usage import Usage
from hyperfed_hub.policy.catalog import Catalog


class Victim(NamedTuple):
    """Sorts from the one that costs least to lose."""

    priority: int
    accelerators: int
    youth: float
    uid: str


class Running:
    """The workloads that could be preempted. It is empty while no PriorityClass exists."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[str, tuple[Victim, Usage]] = {}
        self._levels: dict[int, tuple[dict[str, Victim], QuotaTree]] = {}

    def copy(self, catalog: Catalog) -> "Running":
        """Return an independent index. `catalog` must have the same PriorityClasses."""
        other = Running(catalog)
        other._known = dict(self._known)
        other._levels = {
            value: (dict(victims), QuotaTree({}, quota.used))
            for value, (victims, quota) in self._levels.items()
        }
        return other

    def update(self, uid: str, workload: Workload | None, placement: Placement | None) -> None:
        if known := self._known.pop(uid, None):
            victims, quota = self._levels[known[0].priority]
            del victims[uid]
            quota.refund(known[1])
            if not victims:
                del self._levels[known[0].priority]
        if not (self._catalog.priorities and workload and placement):
            return
        if placement.outcome or placement.held or not (usage := freed_without(placement)):
            return
        size = sum(map(accelerators_charged, usage.values()))
        victim = Victim(self._catalog.priority(workload).value, size, -workload.created, uid)
        self._known[uid] = victim, usage
        victims, quota = self._levels.setdefault(victim.priority, ({}, QuotaTree({})))
        victims[uid] = victim
        quota.charge(usage)

    @property
    def priorities(self) -> Iterable[int]:
        return self._levels

    def below(self, priority: int) -> list[Victim]:
        levels = (victims for value, (victims, _) in self._levels.items() if value < priority)
        return sorted(victim for victims in levels for victim in victims.values())

    def would_pay(self, quota: QuotaTree, wanted: Usage, priority: int) -> bool:
        """Whether `quota` would cover `wanted` without all the work of lower priority."""
        if not quota.shortfall(wanted):
            return True
        quota = QuotaTree(quota.queues, quota.used)
        for value, (_, level) in self._levels.items():
            if value < priority:
                quota.refund(level.used)
        return not quota.shortfall(wanted)
