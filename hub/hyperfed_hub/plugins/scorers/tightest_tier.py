"""Prefers the clusters in which a child's pods fit the lowest tier of the network."""

from hyperfed.kinds.podsets import PodSet
from hyperfed.topology.constraints import Constraint
from hyperfed.topology.tiers import MOST_TIERS
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer
from hyperfed_hub.plugins.topology.domains import (
    Room,
    pods_by_shape,
    tiers_of,
    widest,
)

_MOST_CONSTRAINTS = 8

_Wishes = tuple[tuple[Constraint, tuple[PodSet, ...]], ...]
"""Each constraint that leaves a choice of tiers, with its pods."""


class TightestTier(Scorer[_Wishes]):
    def key(self, child: ChildInfo) -> _Wishes | None:
        group, wishes = child.group, dict[Constraint, list[PodSet]]()
        if not any(each.shape.topology for each in group.template.pod_sets()):
            return None
        # Several children gain more from sharing few clusters, unless their constraint is soft.
        alone = len(child.workload.groups) == 1 and group.replicas == 1 and not group.auto
        for pod_set in group.variant(0, next(iter(group.shares), None)).pod_sets():
            for constraint in pod_set.shape.topology if pod_set.pods else ():
                level = constraint.level
                if not constraint.hard or (alone and (level.tier_name or (level.tier or 0) > 1)):
                    wishes.setdefault(constraint, []).append(_as_fitted(pod_set))
        return tuple((c, tuple(own)) for c, own in wishes.items())[:_MOST_CONSTRAINTS] or None

    def score(self, key: _Wishes, candidate: Candidate) -> Score:
        return (sum(_steps(candidate.free, *wish) for wish in key),)


def _as_fitted(pod_set: PodSet) -> PodSet:
    """Claims that are only named take no room, and would give each namespace its own rankings."""
    return pod_set._replace(shape=pod_set.shape._replace(topology=(), unread_claims=()))


def _steps(free: FreeCapacity, constraint: Constraint, pod_sets: tuple[PodSet, ...]) -> int:
    """How many tiers the pods must go up from the one that they would like best.

    Tiers' numbers mean nothing across clusters, so it counts from each cluster's own first.
    """
    tiers, size = tiers_of(free.table, constraint), constraint.size
    rooms = [(Room(free, shape), pods) for shape, pods in pods_by_shape(pod_sets).items()]
    liked = next((n for n, t in enumerate(tiers) if t.labels[0] == constraint.level.label), 0)
    for steps, tier in enumerate(tiers[liked:]):
        domains = widest(free.table, (tier,))
        if size:
            holds = all(room.partitions(size, domains) >= n // size for room, n in rooms)
        else:
            holds = any(all(room.among(nodes) >= n for room, n in rooms) for nodes in domains)
        if holds:
            return steps
    return MOST_TIERS
