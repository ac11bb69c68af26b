"""Lists a cluster's network domains, with what is free in each."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hyperfed.quantity import is_extended
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.plugins.topology.domains import empty_buckets, name_of, widest


class DomainStatus(NamedTuple):
    tier: int
    tier_name: str
    name: str
    parent: str
    """The name of the domain around it in the next tier, if there is one."""
    nodes: int
    usable_nodes: int
    """Those that are ready and not cordoned."""
    free_nodes: int
    """The usable nodes that have accelerators, of which none is used or reserved."""
    total: Mapping[str, int]
    """CPU, memory and the extended resources of all its nodes, in thousandths."""
    free: Mapping[str, int]
    """What is neither used nor reserved for a placed job, on the usable nodes."""


def domains_of(cluster: ClusterInfo) -> Iterator[DomainStatus]:
    """Yield the domains of the tightest tier first, and within a tier by name."""
    table, free = cluster.table, cluster.free_capacity()
    empty, tiers = FreeCapacity(table, empty_buckets(table)), table.topology.tiers
    resources = sorted({*table.resources, *table.totals})
    shown = [name for name in resources if name in ("cpu", "memory") or is_extended(name)]
    usable = table.selected((), ()) & table.real
    idle = _idle(free, empty) & usable
    for tier, wider in zip(tiers, (*tiers[1:], None), strict=False):
        parents = widest(table, (wider,)) if wider else ()
        named = {name_of(table, tier, nodes): nodes for nodes in widest(table, (tier,))}
        for name, nodes in sorted(named.items()):
            parent = next((each for each in parents if each & nodes), 0)
            yield DomainStatus(
                tier.number or 0,
                tier.noun,
                name,
                name_of(table, wider, parent) if wider and parent else "",
                (nodes & table.real).bit_count(),
                (nodes & usable).bit_count(),
                (nodes & idle).bit_count(),
                {resource: empty.total(resource, nodes & table.real) for resource in shown},
                {resource: free.total(resource, nodes & usable) for resource in shown},
            )


def _idle(free: FreeCapacity, empty: FreeCapacity) -> int:
    columns = [column for column, name in enumerate(free.table.resources) if is_extended(name)]
    columns += free.table.devices.accelerators
    return sum(
        nodes & alike
        for whole, alike in empty.buckets.items()
        if any(whole[column] for column in columns)
        for left, nodes in free.buckets.items()
        if all(left[column] >= whole[column] for column in columns)
    )
