"""Finds the domains that a constraint allows in a cluster, and counts the room in them.

A domain is a set of nodes, as in `cache/node_table.py`.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed.pods import HOSTNAME
from hyperfed.topology.constraints import Constraint, Level
from hyperfed.topology.tiers import Tier, Topology
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import ALL, Free, NodeTable, members

Domains = Sequence[int]

_KEPT = 32
_FEW = 64
_DOMAINS: WeakKeyDictionary[NodeTable, dict[tuple[Tier, ...], Domains]] = WeakKeyDictionary()
_BY_NODE: WeakKeyDictionary[NodeTable, tuple[Domains, dict[int, int]]] = WeakKeyDictionary()
_EMPTY: WeakKeyDictionary[NodeTable, Mapping[Free, int]] = WeakKeyDictionary()


@lru_cache(maxsize=4096)
def tiers_for(topology: Topology, level: Level, hard: bool = True) -> tuple[Tier, ...]:
    """The tiers that a constraint may use, the tightest first. A soft one may use wider ones."""
    if not level.label:
        named = (tier.number for tier in topology.tiers if level.tier_name in tier.names)
        highest = next(named, -1) if level.tier_name else level.tier
        return tuple(t for t in topology.tiers if highest is None or (t.number or 0) <= highest)
    known = (*topology.tiers, *topology.others) if level.by_path else ()
    own = next((tier for tier in known if tier.labels[0] == level.label), None)
    if own is None:
        return (Tier((level.label,)),)
    inner = (tier for tier in known if tier.labels[-len(own.labels) :] == own.labels)
    related = {tier.labels: tier for tier in inner}
    for tier in () if hard else known:
        if own.labels[-len(tier.labels) :] == tier.labels:
            related[tier.labels] = tier
    return tuple(sorted(related.values(), key=lambda tier: -len(tier.labels)))


def tiers_of(table: NodeTable, constraint: Constraint) -> tuple[Tier, ...]:
    return tiers_for(table.topology, constraint.level, constraint.hard)


def widest(table: NodeTable, tiers: tuple[Tier, ...]) -> Domains:
    """The domains of these tiers that lie in no other. They share no node."""
    known = _DOMAINS.get(table)
    if known is None or len(known) > _KEPT:
        known = _DOMAINS[table] = {}
    if tiers not in known:
        if len(tiers) == 1:
            known[tiers] = _grouped(table, tiers[0].labels)
        else:
            found, covered = list[int](), 0
            for tier in reversed(tiers):
                found += (nodes for nodes in widest(table, (tier,)) if not nodes & covered)
                covered = sum(found)
            known[tiers] = tuple(found)
    return known[tiers]


def pieces(table: NodeTable, tiers: tuple[Tier, ...], within: int) -> Domains:
    """What those domains have of `within`."""
    domains = widest(table, tiers)
    if within == ALL:
        return domains
    if len(domains) <= _FEW:
        return [nodes & within for nodes in domains if nodes & within]
    # Two tiers of single nodes would otherwise take quadratic time.
    if (known := _BY_NODE.get(table)) is None or known[0] is not domains:
        known = _BY_NODE[table] = domains, {n: each for each in domains for n in members(each)}
    by_node = known[1]
    return [*{by_node[node] & within: None for node in members(within) if node in by_node}]


def _grouped(table: NodeTable, labels: tuple[str, ...]) -> Domains:
    if labels[0] == HOSTNAME:
        return _single_nodes(table.real.bit_count())
    paths: dict[tuple[str | None, ...], int] = {}
    for node, nodes in table.classes():
        if (path := tuple(map(node.labels.get, labels)))[0] is not None:
            paths[path] = paths.get(path, 0) | nodes
    return tuple(paths.values())


@lru_cache(maxsize=64)
def _single_nodes(count: int) -> Domains:
    return tuple(1 << position for position in range(count))


def name_of(table: NodeTable, tier: Tier, domain: int) -> str:
    """A HyperNode's name, or else the path of label values, the widest first."""
    labels = table.nodes[domain.bit_length() - 1].labels
    keys = tier.labels[:1] if tier.of_hypernodes else reversed(tier.labels)
    return "/".join(labels.get(key, "-") for key in keys)


def empty_buckets(table: NodeTable) -> Mapping[Free, int]:
    """What the nodes have when no pod is on them."""
    if table not in _EMPTY:
        _EMPTY[table] = table.buckets({})[1]
    return _EMPTY[table]


def unconstrained(pod_set: PodSet) -> PodSet:
    shape = pod_set.shape
    return pod_set._replace(shape=shape._replace(topology=())) if shape.topology else pod_set


def partition_of(shape: PodShape) -> Constraint | None:
    """The constraint on its partitions. A hard one goes before a soft one."""
    return max((each for each in shape.topology if each.size), key=lambda c: c.hard, default=None)


def pods_by_shape(pod_sets: Iterable[PodSet]) -> dict[PodShape, int]:
    total: dict[PodShape, int] = {}
    for _, pods, shape in pod_sets:
        if pods:
            total[shape] = total.get(shape, 0) + pods
    return total


class Room:
    """Counts the pods of one shape that fit in any set of nodes."""

    __slots__ = ("_nodes",)

    def __init__(self, free: FreeCapacity, shape: PodShape) -> None:
        by_count: dict[int, int] = {}
        for _, nodes, each in free.openings(shape):
            by_count[each] = by_count.get(each, 0) | nodes
        self._nodes = tuple(by_count.items())

    def among(self, within: int) -> int:
        total = 0
        for each, nodes in self._nodes:
            total += each * (nodes & within).bit_count()
        return total

    def partitions(self, size: int, domains: Domains) -> int:
        return sum(self.among(nodes) // size for nodes in domains)


def cells(table: NodeTable, constraints: Iterable[Constraint]) -> Domains:
    """The largest sets of nodes that lie in one domain of each hard constraint on a whole."""
    found: Domains = (ALL,)
    for constraint in constraints:
        if constraint.hard and not constraint.size:
            tiers = tiers_of(table, constraint)
            found = [piece for cell in found for piece in pieces(table, tiers, cell)]
    return found
