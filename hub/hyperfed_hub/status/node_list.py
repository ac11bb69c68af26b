"""Lists the members' nodes, for `get nodes`."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from hyperfed import selectors
from hyperfed.dra.inventory import PREFIX
from hyperfed.jsontypes import Json
from hyperfed.quantity import format_quantity
from hyperfed.selectors import Selector
from hyperfed.sharing.cards import is_card
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.gpu_counts import gpu_groups
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.status.gpu_inventory import as_gpus

Position = tuple[str, str]
"""The names of a cluster and of one of its nodes."""


class NodeFilter(NamedTuple):
    """An empty field matches everything."""

    cluster: str = ""
    names: Collection[str] = ()
    selector: Selector = ()


def nodes_after(
    members: Mapping[str, ClusterInfo], wanted: NodeFilter, after: Position
) -> Iterator[tuple[Position, Json | None]]:
    """Yield each later node that is looked at, with its row if it is wanted.

    The state may change between two steps. A cluster is shown as it was when its turn came.
    """
    for cluster in [wanted.cluster] if wanted.cluster else sorted(members):
        if cluster < after[0] or not (member := members.get(cluster)):
            continue
        if wanted.names and not any(name in member.nodes for name in wanted.names):
            continue
        capacity, reporting = member.free_capacity(), member.ready
        nodes, count = capacity.table.nodes, capacity.table.real.bit_count()
        last = after[1] if cluster == after[0] else ""
        for position in range(bisect_right(nodes, last, hi=count, key=attrgetter("name")), count):
            node = nodes[position]
            named = not wanted.names or node.name in wanted.names
            shown = named and selectors.matches(wanted.selector, node.labels)
            yield (
                (cluster, node.name),
                _row(cluster, capacity, position, reporting) if shown else None,
            )


def _row(cluster: str, capacity: FreeCapacity, position: int, reporting: bool) -> Json:
    table, bit = capacity.table, 1 << position
    node, nothing = table.nodes[position], (0,) * len(table.resources)
    free = next((free for free, nodes in capacity.buckets.items() if nodes & bit), nothing)
    group = next((group for group in gpu_groups(table) if group.nodes & bit), None)
    resources = {
        name: {
            "total": format_quantity(total, name),
            "free": format_quantity(max(free[table.column[name]], 0), name),
        }
        for name, total in sorted(node.allocatable.items())
        if total and not (is_card(name) or name.startswith(PREFIX))
    }
    return {
        "cluster": cluster,
        "name": node.name,
        "status": ("Ready" if node.ready else "NotReady") if reporting else "Unknown",
        "unschedulable": node.unschedulable,
        "gpuType": node.gpu_type,
        "gpus": as_gpus(group.about.offered + group.about.withheld) if group else 0,
        "freeGpus": as_gpus(group.free(table, free)) if group else 0,
        "resources": resources,
        "labels": dict(node.labels.items()),
        "taints": list(map(str, node.taints)),
    }
