"""Finds whether a member's scheduler could leave a pod pending, although all of a child's fit.

It takes pods one at a time, in any order, and never moves one. Each goes to any of the nodes that
the hub chose for its pod set, or elsewhere once those are full. So where unlike pods share a node,
one may take the devices that only another can use.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import combinations
from operator import add, le, or_
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache import kueue_flavors
from hyperfed_hub.cache.dra.allocator import UnknownResultError
from hyperfed_hub.cache.dra.node_devices import order_matters_on
from hyperfed_hub.cache.node_fit import FreeCapacity, NodeAssignment
from hyperfed_hub.cache.node_table import Ask, Free

_Pods = tuple[int, ...]
"""A number of pods for each pod set."""

_MOST_WORK = 100_000
"""In the units of the planner's budget, as are the costs below."""
_POD_COST, _SUM_COST = 25, 4


class _Set(NamedTuple):
    """A pod set as one node sees it. It has no pods if they can't come to that node."""

    ask: Ask
    pods: int
    repels: tuple[int, ...]
    """The positions of the pod sets with which it shares no node."""


class Contention:
    """Judges assignments of the same pods, within one limit on its work."""

    def __init__(self, free: FreeCapacity, pod_sets: Sequence[PodSet]) -> None:
        self.work = 0
        self.gave_up = False
        self._free, self._pod_sets = free, pod_sets

    def at_risk(self, assignment: Sequence[NodeAssignment]) -> PodSet | None:
        """Return a pod set that may be left short. Past the limit, that is one in doubt."""
        chosen = [sum(nodes for nodes, _ in own) for own in assignment]
        if not any(one & other for one, other in combinations(chosen, 2)):
            return None
        sets, allowed = self._sets(), self._allowed(assignment, chosen)
        reach, before = list(chosen), None
        while reach != before:
            before = list(reach)
            for position in (n for n, own in enumerate(sets) if own.pods):
                if self._can_block(position, sets, reach):
                    if reach[position] == allowed[position] or self.gave_up:
                        return self._pod_sets[position]
                    reach[position] = allowed[position]
        return None

    def may_all_fit(self) -> bool:
        """Whether some order of pods and devices has room for all. Past the limit that is False."""
        sets = self._sets()
        usable = [self._free.usable(pod_set.shape) for pod_set in self._pod_sets]
        wanted, totals = tuple(own.pods for own in sets), {(0,) * len(sets)}
        with suppress(UnknownResultError):
            for free, nodes in self._alike(reduce(or_, usable), usable):
                ways = {(0,) * len(sets)}
                for pods, n, outcomes in _steps(_coming(sets, usable, nodes), free):
                    self._spend(_POD_COST * max(outcomes, 1))
                    ways.add(_plus_one(pods, n) if outcomes else pods)
                for _ in range(nodes.bit_count()):
                    self._spend(_SUM_COST * len(sets) * len(totals) * len(ways))
                    sums = (map(add, total, way) for total in totals for way in ways)
                    totals = {tuple(map(min, wanted, each)) for each in sums}
        return wanted in totals

    def _sets(self) -> list[_Set]:
        shapes = [pod_set.shape for pod_set in self._pod_sets]
        return [
            _Set(
                # Without its nodes it is the same in like clusters, which then share results.
                self._free.ask(own)._replace(nodes=0, levels=()),
                pods,
                tuple(
                    n for n, s in enumerate(shapes) if own.tags & s.avoids or own.avoids & s.tags
                ),
            )
            for _, pods, own in self._pod_sets
        ]

    def _allowed(self, assignment: Sequence[NodeAssignment], chosen: Sequence[int]) -> list[int]:
        """The nodes of each pod set, as the hub holds it to its flavor or its shared claim."""
        free, allowed = self._free, []
        hosts = [free.hosts(own) for own in assignment] if free.quota else ()
        flavors = kueue_flavors.assigned(free, self._pod_sets, hosts)
        for (_, _, shape), flavor, nodes in zip(self._pod_sets, flavors, chosen, strict=True):
            held = (devices := free.table.ask(shape).devices) and devices.shared
            allowed.append(
                nodes if held else nodes | free.usable(flavor.shape if flavor else shape)
            )
        return allowed

    def _can_block(self, position: int, sets: Sequence[_Set], reach: Sequence[int]) -> bool:
        if not self.gave_up:
            try:
                return self._suffice(position, sets, reach)
            except UnknownResultError:
                self.gave_up = True
        return True

    def _suffice(self, position: int, sets: Sequence[_Set], reach: Sequence[int]) -> bool:
        """Whether the pods suffice to close all the nodes of one pod set to its last pod."""
        self._spend(len(self._free.buckets) * len(sets))
        most = tuple(own.pods - (n == position) for n, own in enumerate(sets))
        totals = [(0,) * len(sets)]
        for free, nodes in self._alike(reach[position], reach):
            if not (found := _closing(_coming(sets, reach, nodes), position, free)):
                raise UnknownResultError
            ways, work = found
            self._spend(work)
            times = nodes.bit_count()
            if len(ways) == 1:
                ways, times = [tuple(pods * times for pods in ways[0])], 1
            for _ in range(times):
                self._spend(_SUM_COST * len(sets) * len(totals) * len(ways))
                sums = (tuple(map(add, total, way)) for total in totals for way in ways)
                if not (totals := _least([s for s in sums if all(map(le, s, most))])):
                    return False
        return True

    def _alike(self, within: int, reach: Sequence[int]) -> Iterator[tuple[Free, int]]:
        for free, bucket in self._free.buckets.items():
            parts = [bucket & within]
            for nodes in reach:
                parts = [
                    part for whole in parts for part in (whole & nodes, whole & ~nodes) if part
                ]
            yield from ((free, part) for part in parts)

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise UnknownResultError


def _coming(sets: Sequence[_Set], reach: Sequence[int], nodes: int) -> tuple[_Set, ...]:
    pairs = zip(sets, reach, strict=True)
    return tuple(own if its & nodes else own._replace(pods=0) for own, its in pairs)


def _least(counts: list[_Pods]) -> list[_Pods]:
    """Leave out those that another undercuts in one pod set alone."""
    for n in range(len(counts[0]) if len(counts) > 1 else 0):
        counts = list({(c[:n], c[n + 1 :]): c for c in sorted(counts, reverse=True)}.values())
    return counts


@lru_cache(maxsize=1024)
def _closing(sets: tuple[_Set, ...], position: int, free: Free) -> tuple[list[_Pods], int] | None:
    """Return the pods that may leave a node no room for one pod set, and the work to find them."""
    coming = [n for n, own in enumerate(sets) if own.pods]
    if coming == [position]:
        room = sets[position].ask.per_node(free)
        return [tuple(room * (n == position) for n in range(len(sets)))], _POD_COST
    closing, work = [], 0
    try:
        for pods, n, outcomes in _steps(sets, free):
            if (work := work + _POD_COST * max(outcomes, 1)) > _MOST_WORK:
                return None
            if n == position and not outcomes:
                closing.append(pods)
    except UnknownResultError:
        return None
    return _least(closing), work


def _steps(sets: Sequence[_Set], free: Free) -> Iterator[tuple[_Pods, int, int]]:
    """Yields the pods that a node may have, a pod set's position, and the ways to add its pod."""
    asks = [asked for own in sets if own.pods and (asked := own.ask.devices)]
    every, states = order_matters_on(free, asks), [((0,) * len(sets), free)]
    seen = set(states)
    for pods, left in states:
        for n in (n for n, own in enumerate(sets) if pods[n] < own.pods):
            afters = _after_one(sets, n, pods, left, every=every)
            yield pods, n, len(afters)
            more = _plus_one(pods, n)
            states += (new := [(more, after) for after in afters if (more, after) not in seen])
            seen.update(new)


def _plus_one(pods: _Pods, position: int) -> _Pods:
    return (*pods[:position], pods[position] + 1, *pods[position + 1 :])


def _after_one(
    sets: Sequence[_Set], position: int, pods: _Pods, free: Free, *, every: bool
) -> list[Free]:
    """What one more pod may leave of a node that has `pods`. Empty if it doesn't fit."""
    ask, _, repels = sets[position]
    plain = ask._replace(devices=None)
    if any(pods[other] for other in repels) or not plain.per_node(free):
        return []
    if not ask.devices:
        return [plain.after(free, 1)]
    there = (own.ask.devices for own, count in zip(sets, pods, strict=True) if count)
    return ask.devices.beside(filter(None, there)).outcomes(plain.after(free, 1), every=every)
