"""Finds the flavors of a child that the hub has placed in a member with Kueue, by its nodes.

Kueue takes the first flavor that has quota, whether or not that flavor's nodes have room. So the
hub chooses flavors together with nodes, and then holds the child to them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.kueue_quota import Charge, charges
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.model.kueue import FlavorAssignment
from hyperfed_hub.model.reports import QueueUsage

Hosts = Sequence[Mapping[str, int]]


def assigned(
    capacity: FreeCapacity, pod_sets: Sequence[PodSet], hosts: Hosts
) -> Iterator[FlavorAssignment | None]:
    """Yield the flavors of each pod set, or None if it has none. `capacity` is without them."""
    quota, by_host = capacity.quota, capacity.table.by_host
    for position, (_, pods, shape) in enumerate(pod_sets):
        own = hosts[position] if hosts else ()
        nodes = sum(1 << by_host[host] for host in own if host in by_host)
        options = quota.room(shape) if quota and shape.local_queue else ()
        ranked = {
            each: (
                not nodes & ~capacity.table.ask(each.shape).nodes,
                room >= pods,
                capacity.slots(each.shape) >= pods,
            )
            for each, room in options
        }
        best = max(ranked, key=ranked.__getitem__, default=None)
        quota = quota.taking(best, pods) if quota and best else quota
        yield best


def unreserved(
    pod_sets: Sequence[PodSet], flavors: Sequence[FlavorAssignment | None], reserved: QueueUsage
) -> Iterator[Charge]:
    """Yield what a child will take of the quota beyond what Kueue has reserved for it already."""
    paid = Counter[str]()
    for _, (_, name), amount in charges(reserved):
        paid[name] += amount
    for pod_set, assignment in zip(pod_sets, flavors, strict=True):
        if not assignment:
            continue
        for (flavor, name), each in assignment.costs:
            covered = min(each * pod_set.pods, paid[name])
            paid[name] -= covered
            yield assignment.cluster_queue, (flavor, name), each * pod_set.pods - covered
