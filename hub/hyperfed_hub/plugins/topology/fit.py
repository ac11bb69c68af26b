"""Fits a child's pods within the domains that its topology constraints allow."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import ALL
from hyperfed_hub.plugins.interface import Assignment, NodeFit, NoFit
from hyperfed_hub.plugins.topology.domains import (
    Room,
    cells,
    partition_of,
    pieces,
    pods_by_shape,
    tiers_of,
    unconstrained,
)
from hyperfed_hub.plugins.topology.packing import fit_within, used_domains_first
from hyperfed_hub.plugins.topology.reasons import why_no_domain
from hyperfed_hub.plugins.topology.search import DomainSearch

_SHAPES_KEPT = 64
_PORTIONS: WeakKeyDictionary[FreeCapacity, dict[PodShape, Sequence[int]]] = WeakKeyDictionary()


def _has_hard(pod_sets: Sequence[PodSet]) -> bool:
    return any(constraint.hard for pod_set in pod_sets for constraint in pod_set.shape.topology)


class TopologyFit(NodeFit):
    """Chooses the domains, and leaves the nodes in them to another `NodeFit`."""

    def __init__(self, inner: NodeFit) -> None:
        self._inner = inner

    def fit(self, free: FreeCapacity, pod_sets: Sequence[PodSet]) -> Assignment | NoFit:
        if any(pod_set.shape.topology for pod_set in pod_sets):
            return self._search(free, pod_sets)
        nodes = used_domains_first(free, pod_sets) if free.table.topology.tiers else ALL
        taken = nodes != ALL and fit_within(self._inner, free, pod_sets, nodes)
        return taken or self._inner.fit(free, pod_sets)

    def fit_later(
        self, later: FreeCapacity, now: FreeCapacity, pod_sets: Sequence[PodSet]
    ) -> Assignment | NoFit:
        return self._search(later, pod_sets, now)

    def _search(
        self, free: FreeCapacity, pod_sets: Sequence[PodSet], now: FreeCapacity | None = None
    ) -> Assignment | NoFit:
        work, gave_up = 0, False
        for hard_only in (False, True) if self.copies(free, pod_sets) else ():
            search = DomainSearch(self._inner, free, pod_sets, now=now, hard_only=hard_only)
            found = search.run()
            work, gave_up = work + search.work, search.gave_up
            if found:
                return found._replace(work=work)
            if not gave_up and all(c.hard for each in pod_sets for c in each.shape.topology):
                break
        return NoFit(partial(self._explain, free, pod_sets, gave_up), work)

    def _explain(self, free: FreeCapacity, pod_sets: Sequence[PodSet], gave_up: bool) -> str:
        if reason := why_no_domain(free, pod_sets):
            return reason
        if not (anywhere := self._inner.fit(free, list(map(unconstrained, pod_sets)))):
            return anywhere.explain()
        text = "its tasks have room one by one, but not together in the domains that they need"
        return f"{text}, as far as a bounded search can tell" if gave_up else text

    def counts_exactly(self, pod_sets: Sequence[PodSet]) -> bool:
        return self._inner.counts_exactly(pod_sets) and not _has_hard(pod_sets)

    def copies(self, free: FreeCapacity, pod_sets: Sequence[PodSet]) -> int:
        for pod_set in pod_sets:
            if pod_set.shape.topology:
                break
        else:
            return self._inner.copies(free, pod_sets)
        most = self._inner.copies(free, list(map(unconstrained, pod_sets)))
        for shape, pods in pods_by_shape(pod_sets).items() if most else ():
            partition = partition_of(shape)
            if partition and pods % partition.size:
                shape = shape._replace(topology=tuple(c for c in shape.topology if not c.size))
            most = min(most, sum(portion // pods for portion in self.portions(free, shape)))
        return most

    def fits(self, free: FreeCapacity, pod_sets: Sequence[PodSet]) -> bool:
        if len(pod_sets) == 1 and len((shape := pod_sets[0].shape).topology) == 1:
            # Counting by domain doesn't see that Kueue gives all pods one flavor.
            whole = not (shape.topology[0].size or shape.local_queue)
            if whole and self._inner.counts_exactly(pod_sets):
                return bool(self.copies(free, pod_sets))
        return super().fits(free, pod_sets)

    def portions(self, free: FreeCapacity, shape: PodShape) -> Sequence[int]:
        if not any(constraint.hard for constraint in shape.topology):
            return self._inner.portions(free, shape)
        known = _PORTIONS.get(free)
        if known is None or len(known) > _SHAPES_KEPT:
            known = _PORTIONS[free] = {}
        if shape not in known:
            table, partition = free.table, partition_of(shape)
            room = Room(free, shape._replace(topology=()))
            each = cells(table, shape.topology)
            if partition and partition.hard:
                size, tiers = partition.size, tiers_of(table, partition)
                counts = [size * room.partitions(size, pieces(table, tiers, n)) for n in each]
            else:
                counts = [room.among(nodes) for nodes in each]
            known[shape] = tuple(sorted(filter(None, counts), reverse=True))
        return known[shape]
