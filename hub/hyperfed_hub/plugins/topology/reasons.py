"""Says, with numbers, why no domain of a cluster holds a child's pods."""

from collections.abc import Hashable, Sequence

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed.topology.constraints import Constraint
from hyperfed.topology.tiers import Tier, Topology
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import NodeTable
from hyperfed_hub.model.text import counted, listed
from hyperfed_hub.plugins.topology.domains import (
    Room,
    cells,
    empty_buckets,
    partition_of,
    pieces,
    pods_by_shape,
    tiers_of,
    unconstrained,
    widest,
)


def why_no_domain(free: FreeCapacity, pod_sets: Sequence[PodSet]) -> str:
    """Returns "" if no constraint is at fault on its own, or if a pod fits on no node at all."""
    pod_sets = [pod_set for pod_set in pod_sets if pod_set.pods]
    if not all(free.slots(unconstrained(pod_set).shape) for pod_set in pod_sets):
        return ""
    members: dict[Hashable, tuple[Constraint, list[PodSet]]] = {}
    for pod_set in pod_sets:
        for constraint in pod_set.shape.topology:
            if constraint.hard and not constraint.size:
                members.setdefault(constraint, (constraint, []))[1].append(unconstrained(pod_set))
    reasons = [_whole(free, *each, len(pod_sets)) for each in members.values()]
    reasons += [_partitions(free, pod_set) for pod_set in pod_sets]
    return next(filter(None, reasons), "")


def _whole(free: FreeCapacity, constraint: Constraint, own: Sequence[PodSet], tasks: int) -> str:
    table = free.table
    domains, where = widest(table, tiers_of(table, constraint)), _one(table, constraint)
    for shape, pods in pods_by_shape(own).items():
        if (most := max(map(Room(free, shape).among, domains), default=0)) >= pods:
            continue
        names = [pod_set.name for pod_set in own if pod_set.shape == shape]
        whose = f" for task {listed(names)}" if len(names) < tasks else ""
        if _takes_a_node(table, shape):
            text = f"needs {counted(pods, 'node')} in {where}{whose}; the most free is {most}"
        else:
            text = f"needs room for {counted(pods, 'pod')} in {where}{whose}; the most is {most}"
        return text + _no_wider_tier(table.topology, constraint)
    return ""


def _partitions(free: FreeCapacity, pod_set: PodSet) -> str:
    table, partition, shape = free.table, partition_of(pod_set.shape), unconstrained(pod_set).shape
    if not (partition and partition.hard):
        return ""
    size, room = min(partition.size, pod_set.pods), Room(free, shape)
    tiers, outer = tiers_of(table, partition), pod_set.shape.topology
    each = (room.partitions(size, pieces(table, tiers, nodes)) for nodes in cells(table, outer))
    if (most := max(each, default=0)) >= (wanted := pod_set.pods // size):
        return ""
    unit = counted(size, "node" if _takes_a_node(table, shape) else "pod")
    together = "".join(f" and all in {_one(table, c)}" for c in outer if c.hard and not c.size)
    text = f"needs {counted(wanted, 'partition')} of {unit}, each in {_one(table, partition)}"
    return f"{text}{together}; there is room for {most}{_no_wider_tier(table.topology, partition)}"


def _one(table: NodeTable, constraint: Constraint) -> str:
    tiers = tiers_of(table, constraint)
    return f"one {tiers[-1].noun if tiers else 'domain'}"


def _takes_a_node(table: NodeTable, shape: PodShape) -> bool:
    empty = FreeCapacity(table, empty_buckets(table))
    return all(each == 1 for _, _, each in empty.openings(shape))


def _no_wider_tier(topology: Topology, constraint: Constraint) -> str:
    tier = constraint.level.tier
    if tier is None or any(each.number == tier for each in topology.tiers):
        return ""
    return f" (it has no tier {tier}; {existing_tiers(topology)})"


def existing_tiers(topology: Topology) -> str:
    if not topology.tiers:
        return topology.unread or "its agent reports no network tiers"
    return f"its tiers are {', '.join(map(numbered, topology.tiers))}"


def numbered(tier: Tier) -> str:
    return f"{tier.number} ({tier.names[0]})" if tier.names else str(tier.number)
