"""Packs pods on some of a cluster's nodes, so that they touch few domains."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed_hub.cache.node_fit import ALL, FreeCapacity, NodeTable
from hyperfed_hub.plugins.interface import Assignment, NodeFit, NoFit
from hyperfed_hub.plugins.topology.domains import Room, empty_buckets, pods_by_shape, widest


class IdleNodes(NamedTuple):
    """The nodes on which none of the accelerators that a pod asks for is used."""

    table: NodeTable
    nodes: int

    @classmethod
    def of(cls, free: FreeCapacity, shape: PodShape) -> "IdleNodes":
        spare, idle = free.table.ask(shape).spare, 0
        for whole, alike in empty_buckets(free.table).items():
            most = spare(whole)
            for left, nodes in free.buckets.items():
                if nodes & alike and spare(left) >= most:
                    idle |= nodes & alike
        return cls(free.table, idle)

    def covers(self, domain: int) -> bool:
        return domain & self.nodes == domain

    def surrounds(self, domain: int) -> bool:
        """Whether it lies in an idle domain of the second tier, such as a block."""
        for nodes in widest(self.table, self.table.topology.tiers[1:2]):
            if nodes & domain:
                return self.covers(nodes)
        return False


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
    room, rest = Room(free, shape), table.real & ~sum(domains)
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
