"""Rejects gangs that can't fit by counting resources, which is much quicker than a failing search.

Every check here is a necessary condition, so a gang that passes may still not fit.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.placement.budget import CLUSTER_COST, Budget
from hyperfed_hub.placement.search import Limit

_SIZES_CHECKED = 4
"""For each resource, this many of the pods' requests serve as units."""


class Children(NamedTuple):
    """Some children with the same pods, given for each cluster that they may use."""

    options: Mapping[str, tuple[PodSet, ...]]
    number: int
    split: bool = False
    """It is an automatic split, which is always needed and may span clusters."""


def may_fit(
    gang: Sequence[Children],
    need: int,
    capacities: Mapping[str, FreeCapacity],
    overall: Limit,
    budget: Budget,
) -> bool:
    """Whether there are enough resources for the automatic splits and `need` of the others.

    Each resource is counted in its smallest unit, and then in units of what the pods request.
    The latter sees fragmentation: a node with 12 free GPUs has one unit of 8. Clusters are
    counted in units of a child in the same way, since a child runs in one cluster.
    """
    gang = [children for children in gang if children.options or children.split]
    if not all(children.options for children in gang):
        return False
    if sum(children.number for children in gang if not children.split) < need:
        return False
    budget.spend(CLUSTER_COST * sum(len(children.options) for children in gang))
    usable = _usable_nodes(gang, capacities)
    variants = [set(children.options.values()) for children in gang]

    def supply(resource: str, unit: int, size: int) -> Iterator[tuple[str, int]]:
        for name, nodes in usable.items():
            budget.spend(CLUSTER_COST + len(capacities[name].buckets))
            amounts = capacities[name].amounts(resource, nodes)
            yield name, sum(free // unit * n for free, n in amounts) // size

    for resource, unit in _units(gang, variants):
        budget.spend(CLUSTER_COST * len(gang))
        in_splits, sizes = 0, list[int]()
        for children, own in zip(gang, variants, strict=True):
            if children.split:
                in_splits += _least_of_split(own, resource, unit) * children.number
            else:
                sizes += [min(_in_units(sets, resource, unit) for sets in own)] * children.number
        sizes = sorted(sizes)[:need]
        if not _covers(supply(resource, unit, 1), in_splits + sum(sizes), overall):
            return False
        if sizes and (median := sizes[len(sizes) // 2]) > 1:
            wanted = sum(size // median for size in sizes)
            if not _covers(supply(resource, unit, median), wanted, overall):
                return False
    return True


def _usable_nodes(
    gang: Sequence[Children], capacities: Mapping[str, FreeCapacity]
) -> Mapping[str, int]:
    usable: defaultdict[str, int] = defaultdict(int)
    for children in gang:
        for name, pod_sets in children.options.items():
            for pod_set in pod_sets:
                usable[name] |= capacities[name].usable(pod_set.shape)
    return usable


def _units(
    gang: Sequence[Children], variants: Sequence[set[tuple[PodSet, ...]]]
) -> list[tuple[str, int]]:
    """Each resource with a unit of 1, and then with the requests that take most of it."""
    totals: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for children, own in zip(gang, variants, strict=True):
        for _, pods, shape in (pod_set for pod_sets in own for pod_set in pod_sets):
            for resource, amount in shape.requests:
                totals[resource][amount] += amount * pods * children.number
    units = [(resource, 1) for resource in sorted(totals)]
    for resource, by_size in sorted(totals.items()):
        sizes = sorted(+by_size, key=lambda size: (-by_size[size], size))
        units += [(resource, size) for size in sizes[:_SIZES_CHECKED]]
    return units


def _in_units(pod_sets: Iterable[PodSet], resource: str, unit: int) -> int:
    return sum(
        pods * (dict(shape.requests).get(resource, 0) // unit) for _, pods, shape in pod_sets
    )


def _least_of_split(variants: set[tuple[PodSet, ...]], resource: str, unit: int) -> int:
    """Each task of a split may go to the cluster whose overrides make it cheapest."""
    return sum(
        min(_in_units((s for s in sets if s.name == task), resource, unit) for sets in variants)
        for task in {pod_set.name for sets in variants for pod_set in sets}
    )


def _covers(supply: Iterable[tuple[str, int]], wanted: int, overall: Limit) -> bool:
    """Whether the clusters that `overall` allows have `wanted`. It reads no more than it must."""
    seen, total = dict[str, int](), 0
    for name, amount in supply:
        seen[name] = amount
        total += amount
        if total >= wanted and len(seen) + len(overall.taken) <= overall.maximum:
            return True
    return sum(overall.largest_allowed(seen).values()) >= wanted
