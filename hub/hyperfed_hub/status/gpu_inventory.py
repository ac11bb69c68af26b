"""Counts the fleet's GPUs by type and cluster, for `get gpus`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.gpu_counts import GpuGroup, gpu_groups
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.scheduler.scheduler import Scheduler

_COUNTS = ("total", "free", "used", "unhealthy", "autoscalable")


def as_gpus(thousandths: int) -> float:
    return thousandths / UNIT if thousandths % UNIT else thousandths // UNIT


class GpuInventory:
    """It counts a cluster again only once that has changed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._known: dict[str, tuple[object, list[Json]]] = {}

    def by_cluster(self, now: float, cluster: str = "") -> Iterator[list[Json]]:
        """Yield each cluster's rows. The state may change between two steps."""
        members, reserved = self._scheduler.state.members, self._scheduler.snapshot(now).reserved
        self._known = {name: known for name, known in self._known.items() if name in members}
        for name in [cluster] if cluster else sorted(members):
            if not (member := members.get(name)):
                continue
            free = member.free_capacity()
            available = reserved.get(name, free)
            basis = free, available, member.ready
            if name not in self._known or self._known[name][0] != basis:
                rows = gpu_rows(member, available if available.table is free.table else free)
                self._known[name] = basis, rows
            yield self._known[name][1]


def gpu_rows(member: ClusterInfo, available: FreeCapacity) -> list[Json]:
    """One row for each type. `available` is what is free and not reserved for a waiting job."""
    by_type: defaultdict[tuple[str, str], list[GpuGroup]] = defaultdict(list)
    for group in gpu_groups(member.table):
        by_type[group.about.gpu_type, group.about.resource].append(group)
    takes_work = member.ready and not member.spec.cordoned
    return [
        {
            "type": gpu_type,
            "cluster": member.spec.name,
            "resource": resource,
            **_counts(member, groups),
            "largestGang": _largest_gang(available, groups if takes_work else ()),
        }
        for (gpu_type, resource), groups in sorted(by_type.items())
    ]


def _free(capacity: FreeCapacity, group: GpuGroup) -> Iterator[tuple[int, int]]:
    """The free GPUs on the group's real nodes, as amounts and how many nodes have each."""
    for free, bucket in capacity.buckets.items():
        if nodes := bucket & group.nodes & capacity.table.real:
            yield group.free(capacity.table, free), nodes.bit_count()


def _counts(member: ClusterInfo, groups: Iterable[GpuGroup]) -> dict[str, float]:
    counts, capacity = Counter[str](), member.free_capacity()
    for group in groups:
        about, real = group.about, (group.nodes & capacity.table.real).bit_count()
        counts["total"] += (about.offered + about.withheld) * real
        counts["autoscalable"] += about.offered * (group.nodes.bit_count() - real)
        if about.healthy and member.ready:
            free = sum(amount * nodes for amount, nodes in _free(capacity, group))
            counts.update(free=free, used=about.offered * real - free)
    counts["unhealthy"] = counts["total"] - counts["free"] - counts["used"]
    return {name: as_gpus(counts[name]) for name in _COUNTS}


def _largest_gang(available: FreeCapacity, groups: Iterable[GpuGroup]) -> Json:
    """A gang's pods are alike, so it takes nodes of one size: that which gives the most GPUs."""
    by_size = Counter[int]()
    for group in groups:
        if group.about.healthy and (size := group.about.offered):
            by_size[size] += sum(n for amount, n in _free(available, group) if amount >= size)
    size, nodes = max(
        (+by_size).items(), key=lambda pair: (pair[0] * pair[1], pair), default=(0, 0)
    )
    return {"nodes": nodes, "gpus": as_gpus(size * nodes)}
