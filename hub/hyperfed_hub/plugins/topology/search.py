"""Chooses the domains and the nodes of a child's pods in one cluster, by depth-first search.

The first descent takes the lowest tier, there a domain that is partly used, and of those the one
with the least room that is enough. If all pods are alike and have the same constraints, that
finds a place whenever there is one. Otherwise the search backtracks for a fixed amount of work, so
that every caller gets the same answer.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed.topology.constraints import Constraint
from hyperfed_hub.cache.node_fit import FreeCapacity, NodeAssignment
from hyperfed_hub.cache.node_table import ALL
from hyperfed_hub.plugins.interface import Assignment, NodeFit
from hyperfed_hub.plugins.topology.domains import (
    Domains,
    Room,
    partition_of,
    pieces,
    pods_by_shape,
    tiers_of,
    unconstrained,
    widest,
)
from hyperfed_hub.plugins.topology.packing import IdleNodes, fewest_domains, fit_within

_BACKTRACKING = 10_000
"""The work that may follow the first dead end, in the units of the planner's `Budget`."""
_FIT_COST = 30
_ORDERS = 24


class _Batch(NamedTuple):
    """Pod sets that are packed together, because they have the same constraints."""

    positions: list[int]
    together: dict[Constraint, None]
    """The constraints on all of their pods."""
    partition: Constraint | None


class _State(NamedTuple):
    free: FreeCapacity
    chosen: Mapping[Constraint, int] = {}
    nodes: tuple[tuple[int, NodeAssignment], ...] = ()
    """Assignments so far, each after the position of its pod set."""


class DomainSearch:
    def __init__(
        self,
        inner: NodeFit,
        free: FreeCapacity,
        pod_sets: Sequence[PodSet],
        *,
        now: FreeCapacity | None = None,
        hard_only: bool = False,
    ) -> None:
        """If `free` is the capacity of a later time, domains go first that have the most `now`.

        With `hard_only` it drops every preference, and tries the roomiest domains first.
        """
        self._inner, self._free, self._table = inner, free, free.table
        self._pod_sets, self._plain = pod_sets, [unconstrained(each) for each in pod_sets]
        self._now, self._hard_only = now, hard_only
        self._members: dict[Constraint, list[PodSet]] = {}
        self._limit: int | None = None
        self.work = 0

    @property
    def gave_up(self) -> bool:
        return self._limit is not None and self.work > self._limit

    def _dead_end(self) -> None:
        self._limit = self._limit or self.work + _BACKTRACKING

    def run(self) -> Assignment | None:
        for order in islice(permutations(self._batches()), _ORDERS):
            # Generators on a stack stand in for recursion, which 1,000 tasks would overflow.
            stack: list[Iterator[_State]] = [iter([_State(self._free)])]
            while stack and not self.gave_up:
                if (state := next(stack[-1], None)) is None:
                    stack.pop()
                    self._dead_end()
                elif len(stack) > len(order):
                    return self._assignment(state)
                else:
                    batch = order[len(stack) - 1]
                    stack.append(self._in_domains(batch, list(batch.together), state, ALL))
        return None

    def _assignment(self, state: _State) -> Assignment:
        by_count: list[dict[int, int]] = [{} for _ in self._pod_sets]
        for position, assignment in state.nodes:
            for nodes, each in assignment:
                _add(by_count[position], nodes, each)
        own = (tuple((nodes, n) for n, nodes in each.items() if nodes) for each in by_count)
        return Assignment(state.free, tuple(own))

    def _batches(self) -> list[_Batch]:
        """Those with the fewest places come first."""
        batches: dict[Hashable, _Batch] = {}
        for position, (_, pods, shape) in enumerate(self._pod_sets):
            if not pods:
                continue
            together = [c for c in shape.topology if not c.size and (c.hard or not self._hard_only)]
            together.sort(key=lambda constraint: not constraint.hard)
            partition = partition_of(shape)
            if partition and self._hard_only and not partition.hard:
                partition = None
            key = partition.key if partition else tuple(together)
            batch = batches.setdefault(key, _Batch([], {}, partition))
            batch.positions.append(position)
            batch.together.update(dict.fromkeys(together))
            for constraint in together:
                self._members.setdefault(constraint, []).append(self._plain[position])

        def places(batch: _Batch) -> tuple[int, bool, int]:
            own = [self._plain[position] for position in batch.positions]
            slots = min(self._free.slots(pod_set.shape) for pod_set in own)
            return slots, not batch.partition, -sum(pod_set.pods for pod_set in own)

        return sorted(batches.values(), key=places) if len(batches) > 1 else [*batches.values()]

    def _in_domains(
        self, batch: _Batch, constraints: Sequence[Constraint], state: _State, within: int
    ) -> Iterator[_State]:
        """Yield the ways to place a batch, choosing a domain for each constraint that has none."""
        if not constraints:
            yield from self._on_nodes(batch, state, within)
            return
        first, *rest = constraints
        known = state.chosen.get(first)
        for domain in self._candidates(first, state.free, within) if known is None else [known]:
            chosen = state._replace(chosen={**state.chosen, first: domain})
            yield from self._in_domains(batch, rest, chosen, within & domain)
            self._dead_end()
            if self.gave_up:
                return

    def _candidates(self, constraint: Constraint, free: FreeCapacity, within: int) -> Iterator[int]:
        """Yield the domains in which each kind of the constraint's pods has room, best first."""
        wanted, tiers = pods_by_shape(self._members[constraint]), tiers_of(self._table, constraint)
        rooms = [(Room(free, shape), pods) for shape, pods in wanted.items()]
        shape = max(wanted, key=wanted.__getitem__)
        main, now = Room(free, shape), self._now and Room(self._now, shape)
        tried: set[int] = set()

        idle = IdleNodes.of(free, shape)

        def rank(domain: int) -> tuple[int, ...]:
            nodes = domain & within
            liking = shape.rules.preferred and free.without(~nodes).preference(shape, wanted[shape])
            size = main.among(nodes)
            ready = min(now.among(nodes), wanted[shape]) if now else 0
            if self._hard_only:
                return -ready, -size
            return -ready, -(liking or 0), idle.covers(domain), size, idle.surrounds(domain)

        for some in [tiers] if self._hard_only else [(tier,) for tier in tiers]:
            domains = widest(self._table, some)
            self.work += len(rooms) * (len(domains) + len(free.buckets))
            # The constraint's other pod sets needn't be `within`, so they count all of a domain.
            for room, pods in rooms:
                domains = [nodes for nodes in domains if room.among(nodes) >= pods]
            yield from sorted((n for n in domains if n & within and n not in tried), key=rank)
            tried.update(domains)
        if not constraint.hard:
            yield ALL

    def _on_nodes(self, batch: _Batch, state: _State, within: int) -> Iterator[_State]:
        if partition := batch.partition:
            tiers = tiers_of(self._table, partition)
            for count in range(max(len(tiers), 1) if self._hard_only else 1, len(tiers) + 1):
                for nodes in self._flavors(batch, state.free):
                    domains = pieces(self._table, tiers[:count], within & nodes)
                    yield from self._in_partitions(batch, state, domains)
            if partition.hard:
                return
        pods = {position: self._plain[position].pods for position in batch.positions}
        own = [self._plain[position] for position in batch.positions]
        few = fewest_domains(state.free, own, within) if batch.together else within
        for nodes in dict.fromkeys((few, within)):
            if taken := self._take(state, pods, nodes):
                yield taken
                return

    def _flavors(self, batch: _Batch, free: FreeCapacity) -> list[int]:
        """Partitions are packed one domain at a time, but Kueue gives all of them one flavor."""
        _, pods, shape = max((self._plain[p] for p in batch.positions), key=lambda each: each.pods)
        if not (shape.local_queue and free.quota):
            return [ALL]
        # The other pod sets, such as a leader, may need the nodes of another flavor.
        flavors = [free.usable(each.shape) for each, most in free.quota.room(shape) if most >= pods]
        return flavors if len(batch.positions) == 1 else [*flavors, ALL]

    def _in_partitions(self, batch: _Batch, state: _State, domains: Domains) -> Iterator[_State]:
        """Place the whole partitions, and then the smaller one that the last pods may form."""
        shapes = ((p, partition_of(self._pod_sets[p].shape)) for p in batch.positions)
        sizes = {position: constraint.size for position, constraint in shapes if constraint}
        count = min(self._plain[position].pods // size for position, size in sizes.items())
        rest = {p: n for p, size in sizes.items() if (n := self._plain[p].pods - count * size)}
        for placed in self._spread(state, sizes, count, domains):
            yield from self._spread(placed, rest, 1 if rest else 0, domains)

    def _spread(
        self, state: _State, sizes: Mapping[int, int], count: int, domains: Domains
    ) -> Iterator[_State]:
        """Yield the ways to share out `count` partitions. The first fills the smallest gaps."""
        if not count:
            yield state
            return
        most = self._most_partitions(state, sizes, count, domains)
        now = self._now and Room(self._now, self._plain[next(iter(sizes))].shape)
        order = sorted(most, key=lambda nodes: (-now.among(nodes) if now else 0, most[nodes]))
        for counts in _shares(count, [most[nodes] for nodes in order]):
            self.work += len(order)
            placed: _State | None = state
            for nodes, here in zip(order, counts, strict=True):
                if placed and here:
                    placed = self._take(placed, _times(sizes, here), nodes)
            if placed:
                yield placed
            self._dead_end()
            if self.gave_up:
                return

    def _most_partitions(
        self, state: _State, sizes: Mapping[int, int], count: int, domains: Domains
    ) -> dict[int, int]:
        """How many partitions each domain has room for, if any."""
        wanted = pods_by_shape(self._plain[p]._replace(pods=size) for p, size in sizes.items())
        rooms = [(Room(state.free, shape), pods) for shape, pods in wanted.items()]
        self.work += len(rooms) * (len(domains) + len(state.free.buckets))
        counted = {nodes: min(r.among(nodes) // pods for r, pods in rooms) for nodes in domains}
        if len(rooms) == 1:
            return {nodes: most for nodes, most in counted.items() if most}
        # Unlike pods compete for the same nodes, so only a fit can tell.
        found, total = {}, 0
        for nodes in sorted(counted, key=counted.__getitem__):
            low, high = 0, min(counted[nodes], count) if total < 2 * count else 0
            while low < high:
                middle = (low + high + 1) // 2
                fits = self._take(state, _times(sizes, middle), nodes)
                low, high = (middle, high) if fits else (low, middle - 1)
            if low:
                found[nodes], total = low, total + low
        return found

    def _take(self, state: _State, pods: Mapping[int, int], within: int) -> _State | None:
        pod_sets = [self._plain[position]._replace(pods=count) for position, count in pods.items()]
        self.work += len(pod_sets) * (_FIT_COST + 3 * len(state.free.buckets))
        if not (taken := fit_within(self._inner, state.free, pod_sets, within)):
            return None
        return _State(
            taken.free, state.chosen, (*state.nodes, *zip(pods, taken.nodes, strict=True))
        )


def _add(by_count: dict[int, int], nodes: int, each: int) -> None:
    """Add pods to sets of nodes that go by their number of pods. Partitions may share a node."""
    before = list(by_count.items())
    for count, _ in before:
        by_count[count] &= ~nodes
    for count, own in (*before, (0, nodes & ~sum(own for _, own in before))):
        by_count[count + each] = by_count.get(count + each, 0) | own & nodes


def _times(sizes: Mapping[int, int], count: int) -> dict[int, int]:
    return {position: size * count for position, size in sizes.items()}


def _shares(total: int, most: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yield each way to write `total` as a sum within `most`, with the early terms largest."""
    counts, start, left = [0] * len(most), 0, total
    while left <= sum(most[start:]):
        for position in range(start, len(most)):
            counts[position] = min(left, most[position])
            left -= counts[position]
        yield counts
        spare = 0
        for start in range(len(most), 0, -1):
            if counts[start - 1] and spare:
                counts[start - 1] -= 1
                left += 1
                break
            spare += most[start - 1] - counts[start - 1]
            left += counts[start - 1]
        else:
            return
