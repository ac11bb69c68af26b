"""Packs pods on some of a cluster's nodes, so that they touch few domains."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import ALL
from hyperfed_hub.plugins.interface import Assignment, NodeFit, NoFit
from hyperfed_hub.plugins.topology.domains import Room, empty_buckets, pods_by_shape, widest


class IdleNodes(NamedTuple):
    """The nodes that have the accelerators which a pod asks for, by whether any is in use."""

    idle: int
    used: int
    in_idle_blocks: int
    """All nodes of the idle domains of the second tier."""

    @classmethod
    def of(cls, free: FreeCapacity, shape: PodShape) -> "IdleNodes":
        table = free.table
        spare, idle, used = table.ask(shape).spare, 0, 0
        spares = [(spare(left), nodes) for left, nodes in free.buckets.items()]
        for whole, alike in empty_buckets(table).items():
            if most := spare(whole):
                own = alike & sum(nodes for left, nodes in spares if left >= most)
                idle, used = idle | own, used | alike & ~own
        blocks = widest(table, table.topology.tiers[1:2])
        return cls(idle, used, sum(nodes for nodes in blocks if not nodes & used))

    def covers(self, domain: int) -> bool:
        return not domain & self.used and bool(domain & self.idle)

    def surrounds(self, domain: int) -> bool:
        return bool(domain & self.in_idle_blocks)


def fit_within(
    inner: NodeFit, free: FreeCapacity, pod_sets: Sequence[PodSet], nodes: int
) -> Assignment | NoFit:
    taken = inner.fit(free.without(~nodes), pod_sets)
    return taken._replace(free=taken.free.plus(free, ~nodes)) if taken and nodes != ALL else taken


def used_domains_first(free: FreeCapacity, pod_sets: Sequence[PodSet]) -> int:
    """The nodes to try first for pods without a constraint, which keeps idle domains whole.

    They are all but those of idle domains, and then as few idle domains as the pods need.
    """
    table, tiers = free.table, free.table.topology.tiers
    wanted = pods_by_shape(pod_sets)
    if not wanted or any(shape.rules.preferred for shape in wanted):
        return ALL
    shape = max(wanted, key=wanted.__getitem__)
    idle = IdleNodes.of(free, shape)
    if not (domains := list(filter(idle.covers, widest(table, tiers[:1])))):
        return ALL
    room, rest = Room(free, shape), table.real & ~(sum(domains) & idle.idle)
    if room.among(rest) >= wanted[shape]:
        return rest
    return _enough(room, wanted[shape], sorted(domains, key=idle.surrounds), rest)


def fewest_domains(free: FreeCapacity, pod_sets: Sequence[PodSet], within: int) -> int:
    """The nodes to try first for pods that want to be close: the roomiest tightest domains."""
    tiers, wanted = free.table.topology.tiers, pods_by_shape(pod_sets)
    domains = [both for nodes in widest(free.table, tiers[:1]) if (both := nodes & within)]
    if len(domains) < 2 or any(shape.rules.preferred for shape in wanted):
        return within
    shape = max(wanted, key=wanted.__getitem__)
    room = Room(free, shape)
    domains.sort(key=room.among, reverse=True)
    return _enough(room, wanted[shape], domains, 0) & within


def _enough(room: Room, pods: int, domains: Iterable[int], nodes: int) -> int:
    for domain in domains:
        if room.among(nodes := nodes | domain) >= pods:
            return nodes
    return ALL
