"""Packs a child's pods on a cluster's nodes by their resource requests and node rules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.dra.contention import Contention
from hyperfed_hub.cache.node_fit import FreeCapacity, NodeAssignment
from hyperfed_hub.cache.node_table import ALL
from hyperfed_hub.plugins.device_doubts import contention_error
from hyperfed_hub.plugins.fit_errors import fit_error
from hyperfed_hub.plugins.interface import Assignment, NodeFit, NoFit

_OTHER_ORDERS = 3


class ResourceFit(NodeFit):
    def fit(self, free: FreeCapacity, pod_sets: Sequence[PodSet]) -> Assignment | NoFit:
        for order in _orders(free, pod_sets) if free.copies(pod_sets) else ():
            if taken := _packed(free, pod_sets, order):
                if self.counts_exactly(pod_sets) or not any(s.shape.claims for s in pod_sets):
                    return taken
                return _in_any_order(free, pod_sets, taken)
        if len(pod_sets) > 1 and any(pod_set.shape.rules.preferred for pod_set in pod_sets):
            # One task's preference may have taken the only nodes of another.
            return self.fit(free, list(map(_indifferent, pod_sets)))
        return NoFit(partial(fit_error, free, pod_sets))

    def counts_exactly(self, pod_sets: Sequence[PodSet]) -> bool:
        return len(pod_sets) < 2 or all(s.shape == pod_sets[0].shape for s in pod_sets)


def _packed(
    free: FreeCapacity, pod_sets: Sequence[PodSet], order: Sequence[int], *, apart: bool = False
) -> Assignment | None:
    """With `apart`, no two pod sets share a node."""
    nodes, within = [NodeAssignment()] * len(pod_sets), ALL
    for position in order:
        _, pods, shape = pod_sets[position]
        free, nodes[position], left = free.fill(shape, pods, within)
        if left:
            return None
        if apart:
            within &= ~sum(own for own, _ in nodes[position])
    return Assignment(free, tuple(nodes))


def _in_any_order(
    free: FreeCapacity, pod_sets: Sequence[PodSet], first: Assignment
) -> Assignment | NoFit:
    """Return `first` or another packing that the member binds in whatever order it takes pods."""
    contention = Contention(free, pod_sets)
    if not (at_risk := contention.at_risk(first.nodes)):
        return first._replace(work=contention.work)
    tried = {first.nodes}
    for apart, order in product((False, True), _orders(free, pod_sets)):
        if (taken := _packed(free, pod_sets, order, apart=apart)) and taken.nodes not in tried:
            tried.add(taken.nodes)
            if not contention.at_risk(taken.nodes):
                return taken._replace(work=contention.work)
    return NoFit(partial(contention_error, at_risk, gave_up=contention.gave_up), contention.work)


def _indifferent(pod_set: PodSet) -> PodSet:
    shape = pod_set.shape
    return pod_set._replace(shape=shape._replace(rules=replace(shape.rules, preferred=())))


def _orders(free: FreeCapacity, pod_sets: Sequence[PodSet]) -> Iterator[list[int]]:
    """The pods with the fewest places go first. Packing is hard, so a few others get to lead."""
    order = sorted(
        (position for position, pod_set in enumerate(pod_sets) if pod_set.pods),
        key=lambda position: free.slots(pod_sets[position].shape),
    )
    yield order
    for position in order[1 : 1 + _OTHER_ORDERS]:
        yield [position, *(other for other in order if other != position)]
