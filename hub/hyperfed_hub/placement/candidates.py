"""Which clusters a child may go to, whatever their free capacity, and what it is in each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress
from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.workload import Group, Workload
from hyperfed_hub.cache.cluster_index import any_admissions, learned_about
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import admitted_group, refusal_of
from hyperfed_hub.model.job_progress import finished_by, group_for_the_rest
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.reports import MemberInfo
from hyperfed_hub.model.text import timestamp
from hyperfed_hub.placement.feasibility import FeasibleSet, Variant, Variation, feasible_sets_of
from hyperfed_hub.plugins.filters import Constraints, Needs, Reason
from hyperfed_hub.plugins.gang_scheduler import ganged
from hyperfed_hub.policy.catalog import Catalog, with_rules
from hyperfed_hub.policy.overrides import OverrideError, Rule
from hyperfed_hub.policy.propagation import Policy

__all__ = ["ByCluster", "Candidates", "Reason", "Scope", "find_candidates"]

T = TypeVar("T")


class Scope(NamedTuple):
    """Everything but the clusters that decides a child's sites. Most children share one."""

    group: Group
    policy: Policy | None
    rules: tuple[Rule, ...]
    refusals: tuple[tuple[str, str], ...]
    detours: tuple[tuple[str, str], ...]
    """Clusters that it keeps away from for now, and why."""
    volume_home: str = ""
    finished: Progress = NO_PROGRESS

    @classmethod
    def of(
        cls,
        catalog: Catalog,
        workload: Workload,
        group: Group,
        index: int,
        placement: Placement,
    ) -> "Scope":
        refusals = [
            refusal
            for refusal in placement.refusals
            if refusal.child.group == group.name
            and (group.open or not refusal.name_taken or refusal.child.index == index)
        ]
        own = tuple((r.child.cluster, r.message) for r in refusals if not r.temporary)
        policy = catalog.policy_for(workload, group, index)
        detours = [
            (name, f"is avoided until {timestamp(avoided.until)}: {avoided.cause}")
            for name, avoided in placement.gang.avoided.items()
            if avoided.until
        ]
        detours += [(r.child.cluster, r.message) for r in refusals if r.temporary]
        # The pods of the next attempt would have the same names.
        detours += [
            (stone.cluster, stone.stuck)
            for stone in placement.tombstones
            if stone.stuck and (group.open or stone.key == group.key(index))
        ]
        detours += [
            (child.cluster, "has run its own part of this job, under the same name")
            for child in (placement.children.values() if group.plain else ())
            if child.end
        ]
        rules = catalog.rules_for(workload, group, index)
        home = placement.volume_home(group.key(index)) if placement.volume_claims else ""
        return cls(group, policy, rules, own, tuple(detours), home, finished_by(placement, group))


class ByCluster(Mapping[str, T]):
    """A value for each cluster of a ground, kept once for each variant. It follows the fleet."""

    __slots__ = ("by_variant", "feasible", "paused_too")

    def __init__(
        self, feasible: FeasibleSet, by_variant: Sequence[T], *, paused_too: bool = False
    ) -> None:
        self.feasible, self.by_variant, self.paused_too = feasible, by_variant, paused_too

    @property
    def variants(self) -> Mapping[str, int]:
        feasible = self.feasible.current()
        return feasible.usable if self.paused_too else feasible.open

    def __getitem__(self, cluster: str) -> T:
        return self.by_variant[self.variants[cluster]]

    def __contains__(self, cluster: object) -> bool:
        return cluster in self.variants

    def __iter__(self) -> Iterator[str]:
        return iter(self.variants)

    def __len__(self) -> int:
        return len(self.variants)


@dataclass(eq=False, slots=True)
class Candidates:
    policy: Policy | None
    feasible: FeasibleSet
    locals: tuple[Group, ...]
    """The group in each variant of the ground."""
    shapes: tuple[str, ...] = ()
    """Those of its pods, unless nothing is known of any pod in its namespace."""

    @property
    def groups(self) -> Mapping[str, Group]:
        """For each cluster that it may use: the group after that cluster's overrides."""
        return ByCluster(self.feasible, self.locals, paused_too=True)

    def each(self, value: Callable[[Group], T]) -> ByCluster[T]:
        """For each cluster to which it may be dispatched."""
        return ByCluster(self.feasible, tuple(map(value, self.locals)))

    @property
    def bars(self) -> Mapping[str, Reason]:
        return self.feasible.bars()

    @property
    def paused(self) -> AbstractSet[str]:
        """Those of `groups` to which the policy suspends dispatching."""
        return self.feasible.current().paused

    @property
    def tiers(self) -> Sequence[Mapping[str, int]]:
        """Sets of clusters to try in order. Each maps a cluster to its rank in the set."""
        return self.feasible.current().tiers

    @property
    def named(self) -> list[Group]:
        """Those of `groups` whose pod sets may depend on the child's name."""
        return [group for group in self.locals if group.template.name_matters]

    def tier(self, position: int) -> Mapping[str, int]:
        tiers = self.tiers
        return tiers[min(position, len(tiers) - 1)]


def find_candidates(
    scope: Scope,
    workload: Workload,
    catalog: Catalog,
    members: Mapping[str, ClusterInfo],
    *,
    patient: bool = False,
) -> Candidates:
    """With `patient`, a cluster that is barred only for now counts as usable."""
    feasible_sets, group = (
        feasible_sets_of(catalog, members),
        group_for_the_rest(scope.group, scope.finished),
    )
    variation = Variation(scope.rules, isinstance(group.template.job, PodGroupJob))
    variants = feasible_sets.variants(variation)
    found = [_local(workload, group, variant, ()) for variant in variants]
    shapes: tuple[str, ...] = ()
    if any_admissions(members, workload.namespace):
        shapes = tuple({s.shape: None for local, _ in found for s in local.template.samples})
        if learned := learned_about(members, shapes):
            variation = variation._replace(learned=learned)
            variants = feasible_sets.variants(variation)
            found = [_local(workload, group, variant, shapes) for variant in variants]
    names = group.cluster_names
    terms = Constraints(
        workload.namespace,
        names,
        group.name if names else "",
        scope.policy,
        scope.refusals,
        scope.detours,
        patient,
        volume_home=scope.volume_home,
        resumes=any(scope.finished),
    )
    feasible = feasible_sets.feasible(
        terms, variation, variants, tuple(needs for _, needs in found)
    )
    return Candidates(scope.policy, feasible, tuple(local for local, _ in found), shapes)


def _local(
    workload: Workload, group: Group, variant: Variant, shapes: tuple[str, ...]
) -> tuple[Group, Needs | str]:
    """The group in the variant's clusters, and what it asks of them or why they can't take it."""
    rules, schedulers, outcomes = variant
    try:
        local = with_rules(workload, group, rules)
    except OverrideError as error:
        return group, str(error)
    if schedulers:
        local = ganged(local, MemberInfo(gang_schedulers=schedulers))
    known = dict(zip(shapes, outcomes, strict=False))
    local = admitted_group(local, known)
    return local, refusal_of(local.template, known) or Needs.of(local.template)
