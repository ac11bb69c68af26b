"""The clusters that one kind of child may use, shared by all workloads that ask the same."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from hyperfed.kinds.podgroups import GangScheduler
from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import NOTHING_LEARNED, Learned, Outcomes
from hyperfed_hub.model.changelog import EVERY, Changelog, Changes
from hyperfed_hub.plugins.filters import Constraints, Needs, Reason, bar
from hyperfed_hub.policy.catalog import Catalog, targeting
from hyperfed_hub.policy.overrides import Rule
from hyperfed_hub.policy.propagation import affinity_miss

_KEPT_UNUSED = 256
_VARIATIONS_KEPT = 4096

Variant = tuple[tuple[Rule, ...], tuple[GangScheduler, ...], Outcomes]
"""Clusters with the same one get the same object for a child."""
_PLAIN: tuple[Variant, ...] = (((), (), ()),)


class Variation(NamedTuple):
    """What makes a child's object differ from cluster to cluster."""

    rules: tuple[Rule, ...]
    ganged: bool
    learned: Learned = NOTHING_LEARNED

    def at(self, member: ClusterInfo) -> Variant:
        rules = self.rules and targeting(self.rules, member.spec)
        schedulers = member.info.gang_schedulers if self.ganged else ()
        return rules, schedulers, self.learned.by_cluster.get(member.spec.name, ())


class FeasibleSet:
    """Read its tables through `current`, which judges anew only the clusters that changed."""

    def __init__(
        self,
        feasible_sets: "FeasibleSets",
        terms: Constraints,
        variation: Variation,
        variants: tuple[Variant, ...],
        needs: tuple[Needs | str, ...],
    ) -> None:
        self.terms, self.variation, self._variants = terms, variation, variants
        self._feasible_sets, self._needs, self._rules = feasible_sets, needs, feasible_sets.rules
        self._seen = -1
        self.usable: dict[str, int] = {}
        """Each with the position of its variant."""
        self.open = {} if terms.policy else self.usable
        """Those that aren't paused."""
        self.paused: set[str] = set()
        self.tiers: list[dict[str, int]] = (
            [{} for _ in terms.policy.terms] if terms.policy else [{}]
        )

    @property
    def outdated(self) -> bool:
        """Whether the fleet has other variants now, so that its users must ask for a new one."""
        return self._feasible_sets.variants(self.variation) != self._variants

    def current(self) -> "FeasibleSet":
        if self._seen != self._rules.count:
            changed = [EVERY] if self._seen < 0 else self._rules.since(self._seen)
            self._seen, named = self._rules.count, self.terms.cluster_names
            if EVERY in changed:
                changed = [*(named or self._feasible_sets.members), *changed]
            for name in changed:
                if not named or name in named:
                    self._judge(name)
        return self

    def _variant(self, member: ClusterInfo) -> int | None:
        variant = self.variation.at(member)
        return self._variants.index(variant) if variant in self._variants else None

    def bar(self, member: ClusterInfo) -> Reason | None:
        if (variant := self._variant(member)) is None:
            return Reason(member.spec.name, "has just changed")
        return bar(self.terms, self._needs[variant], member, self._feasible_sets.catalog)

    def bars(self) -> Mapping[str, Reason]:
        return _Bars(self, self._feasible_sets.members)

    def _judge(self, name: str) -> None:
        for table in (self.usable, self.open, *self.tiers):
            table.pop(name, None)
        self.paused.discard(name)
        member, policy = self._feasible_sets.members.get(name), self.terms.policy
        if not member or self.bar(member):
            return
        self.usable[name] = variant = self._variant(member) or 0
        if not policy:
            self.tiers[0][name] = 0
            return
        if policy.suspends(name) and not self.terms.patient:
            self.paused.add(name)
        else:
            self.open[name] = variant
        for tier, term in zip(self.tiers, policy.terms, strict=True):
            for rank, affinity in enumerate(term):
                if not affinity_miss(affinity, member.spec):
                    tier.setdefault(name, rank)


class _Bars(Mapping[str, Reason]):
    """Worded on reading, since only explanations need them."""

    def __init__(self, feasible: FeasibleSet, members: Mapping[str, ClusterInfo]) -> None:
        self._feasible, self._members, self._usable = feasible, members, feasible.current().usable

    def __getitem__(self, name: str) -> Reason:
        if name in self._usable or not (reason := self._feasible.bar(self._members[name])):
            raise KeyError(name)
        return reason

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._members if name not in self._usable)

    def __len__(self) -> int:
        return len(self._members) - len(self._usable)


class FeasibleSets:
    def __init__(
        self, catalog: Catalog, members: Mapping[str, ClusterInfo], rules: Changes
    ) -> None:
        self.catalog, self.members, self.rules = catalog, members, rules
        self._known: WeakValueDictionary[Hashable, FeasibleSet] = WeakValueDictionary()
        self._recent: deque[FeasibleSet] = deque(maxlen=_KEPT_UNUSED)
        self._variants: dict[Variation, tuple[Variant, ...]] = {}
        self._seen = 0

    def variants(self, variation: Variation) -> tuple[Variant, ...]:
        if not any(variation):
            return _PLAIN
        if self._seen != self.rules.count or len(self._variants) > _VARIATIONS_KEPT:
            self._seen, self._variants = self.rules.count, {}
        if variation not in self._variants:
            found = dict.fromkeys(map(variation.at, self.members.values()))
            self._variants[variation] = tuple(found)
        return self._variants[variation]

    def feasible(
        self,
        terms: Constraints,
        variation: Variation,
        variants: tuple[Variant, ...],
        needs: tuple[Needs | str, ...],
    ) -> FeasibleSet:
        key = terms, variation, variants, needs
        if (feasible := self._known.get(key)) is None:
            feasible = self._known[key] = FeasibleSet(self, *key)
            self._recent.append(feasible)
        return feasible


def feasible_sets_of(catalog: Catalog, members: Mapping[str, ClusterInfo]) -> FeasibleSets:
    """The fleet's own cache, or a throwaway one for a dry run's catalog or clusters."""
    if not (isinstance(members, ClusterIndex) and members.catalog is catalog):
        return FeasibleSets(catalog, members, Changelog().rules)
    if FeasibleSets not in members.caches:
        members.caches[FeasibleSets] = FeasibleSets(catalog, members, members.changelog.rules)
    known: FeasibleSets = members.caches[FeasibleSets]
    return known
