"""Works out what a child's target, followers and claims mean for its placement."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from hyperfed.kinds.podsets import PodSet
from hyperfed.kinds.workload import Group, Workload
from hyperfed.registry import COMPUTE_DOMAIN, VOLUME_CLAIM
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.text import listed
from hyperfed_hub.placement.feasibility import FeasibleSet
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.interface import NO_TIE, ChildInfo, Tie
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.propagation import Policy


class FollowerPods(NamedTuple):
    """A `FollowerChild`. It names no workload, so that like targets share a feasible set."""

    feasible: FeasibleSet
    by_variant: tuple[tuple[PodSet, ...], ...]

    @classmethod
    def of(cls, feasible: FeasibleSet, groups: Iterable[Group], *, elastic: bool) -> Self:
        def least(group: Group) -> tuple[PodSet, ...]:
            template = group.template if group.auto else group.variant(0, group.shares[0])
            if not elastic:
                return template.pod_sets()
            sizes = zip(template.pod_sets(), template.job.gang_sizes(), strict=True)
            return tuple(pod_set._replace(pods=size) for pod_set, size in sizes)

        return cls(feasible, tuple(map(least, groups)))

    def obstacle(self, cluster: ClusterInfo) -> str:
        if (variant := self.feasible.current().usable.get(cluster.spec.name)) is None:
            reason = self.feasible.rejection(cluster)
            return reason.message if reason and reason.never else ""
        fitted = registry.NODE_FIT.fit(cluster.ideal_capacity(), self.by_variant[variant])
        return "" if fitted else fitted.explain()


def tie_of(
    catalog: Catalog, workload: Workload, placement: Placement, group: Group, policy: Policy | None
) -> Tie:
    ties = catalog.ties
    pin, followers = ties.target_pin(workload), ties.followers_of(workload)
    # A target that a policy copies keeps its copies, and its followers may join any of them.
    if not pin and (not followers or (policy and policy.copies(group.template))):
        return NO_TIE
    own = {child.cluster for child in placement.children.values() if child.placed}
    if pin and not pin.clusters:
        # While its target has no cluster, it stays where it is.
        pin = pin._replace(clusters=tuple(sorted(own)))
    others = [f"{each.kind.key}/{each.name}" for each in followers]
    together = listed([str(workload.options.same_cluster_as), *others] if pin else others)
    clusters = tuple(sorted({name for each in followers for name in ties.clusters_of(each)}))
    return Tie((pin,) if pin else (), f"it runs with {together}", followers, clusters)


def with_claims(child: ChildInfo, catalog: Catalog) -> ChildInfo:
    """Adds what the hub's claims ask. An override or a mutator may have named them."""
    tie = child.tie
    for ref in child.template.references:
        if ref in catalog.channels:
            # NVLink ends at the cluster, and the driver waits for all of the domain's nodes.
            tie = tie._replace(one_cluster=f"it uses a {COMPUTE_DOMAIN.name}")
        elif ref.kind == VOLUME_CLAIM.name and ref in catalog.dependencies:
            pin = catalog.ties.claim_pin(child.workload, ref)
            pins = (*tie.pins, pin) if pin else tie.pins
            tie = tie._replace(pins=pins, one_cluster=f"it uses the {ref.kind} {ref.name}")
    return child if tie is child.tie else child._replace(tie=tie)
