"""Chooses a cluster for each child of a known size, by depth-first search.

The first descent is the greedy choice: the scorers' favourite, then the nodes that the pods prefer,
then clusters that the workload already uses, then the tightest one that fits all the rest, then the
largest. Backtracking finds what that misses, as far as the budget allows. If all pods are alike, a
search that doesn't run out finds any placement that exists.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.node_fit import FreeCapacity, NodeAssignment
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.placement import exact_packing
from hyperfed_hub.placement.budget import CLUSTER_COST, STEP_COST, Budget
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.interface import Score

T = TypeVar("T")


@dataclass(eq=False)
class Limit:
    """Bounds on the domains (clusters, regions and so on) that some children occupy."""

    minimum: int = 0
    maximum: int = UNLIMITED
    per_domain: int = UNLIMITED
    domains: Mapping[str, str] | None = None
    """Each cluster's domain. None if each cluster is its own."""
    taken: dict[str, int] = field(default_factory=dict)

    def domain(self, cluster: str) -> str:
        return cluster if self.domains is None else self.domains[cluster]

    def allows(self, cluster: str) -> bool:
        count = self.taken.get(self.domain(cluster), 0)
        return count < self.per_domain and (count > 0 or len(self.taken) < self.maximum)

    def add(self, cluster: str, count: int = 1) -> None:
        domain = self.domain(cluster)
        self.taken[domain] = self.taken.get(domain, 0) + count
        if not self.taken[domain]:
            del self.taken[domain]

    @property
    def missing(self) -> int:
        return max(self.minimum - len(self.taken), 0)

    @property
    def binding(self) -> bool:
        return bool(self.minimum) or min(self.maximum, self.per_domain) < UNLIMITED

    def largest_allowed(self, free: Mapping[str, int]) -> dict[str, int]:
        """Of `free`, the domains in use and as many of the largest others as `maximum` allows."""
        fresh = sorted(free.keys() - self.taken.keys(), key=lambda name: (-free[name], name))
        allowed = fresh[: max(self.maximum - len(self.taken), 0)]
        return {name: free[name] for name in (*self.taken, *allowed) if name in free}


class Item(NamedTuple):
    """A child. Those with the same `options` object and limits are interchangeable."""

    options: Mapping[str, tuple[PodSet, ...]]
    limits: tuple[Limit, ...] = ()
    scores: Mapping[str, Score] = {}
    """What the scorers make of each cluster. The lowest is tried first. Empty if none applies."""
    required: bool = False
    """It is never among those that are left out."""


class Found(NamedTuple, Generic[T]):
    choices: dict[int, tuple[str, tuple[NodeAssignment, ...]]]
    """For each item that was placed, by its position: the cluster and the nodes."""
    capacities: dict[str, FreeCapacity]
    rest: T


def search(
    items: Sequence[Item],
    need: int,
    capacities: Mapping[str, FreeCapacity],
    overall: Limit,
    finish: Callable[[dict[str, FreeCapacity]], T | None],
    budget: Budget,
) -> Found[T] | None:
    """Place at least `need` items, so that `finish` accepts the capacity that is left.

    `overall` counts clusters, and is among every new child's limits. Limits are restored.
    """
    first = _Search(items, need, capacities, overall, budget)
    found = first.run(finish)
    if found is None and first.unfinished and (pinned := first.pinned_by_size(capacities)):
        return _Search(pinned, need, capacities, overall, budget).run(finish)
    return found


class _Search:
    def __init__(
        self,
        items: Sequence[Item],
        need: int,
        capacities: Mapping[str, FreeCapacity],
        overall: Limit,
        budget: Budget,
    ) -> None:
        self.capacities, self.overall, self.budget = dict(capacities), overall, budget
        self.skips = len(items) - need
        self.choices: dict[int, tuple[str, tuple[NodeAssignment, ...]]] = {}
        classes: dict[tuple[int, tuple[Limit, ...], bool], list[int]] = {}
        for position, item in enumerate(items):
            classes.setdefault((id(item.options), item.limits, item.required), []).append(position)
        self.items = items
        # The hardest go first. Each position comes with how many of its class are still to go.
        self.classes = ordered = list(classes.values())
        if len(ordered) > 1:
            ordered.sort(key=lambda positions: self._difficulty(items[positions[0]]))
        self.order = [(p, len(group) - n) for group in ordered for n, p in enumerate(group)]
        self.pods_ahead = sum(map(_pods, items))
        # Generators on a stack stand in for recursion, which 1,000 children would overflow.
        self.stack: list[Iterator[frozenset[str]]] = [iter([frozenset()])]
        self.greedy = True

    def pinned_by_size(self, capacities: Mapping[str, FreeCapacity]) -> list[Item] | None:
        """Pin items to clusters by exact packing, if they are of two sizes and otherwise alike."""
        if len(self.classes) != 2:
            return None
        one, other = (self.items[positions[0]] for positions in self.classes)
        slots = {}
        for name in one.options.keys() & other.options.keys():
            shapes = {pod_set.shape for item in (one, other) for pod_set in item.options[name]}
            if len(shapes) == 1:
                slots[name] = capacities[name].slots(*shapes)
        sizes, counts = (_pods(one), _pods(other)), (len(self.classes[0]), len(self.classes[1]))
        slots = self.overall.largest_allowed(slots)
        self.budget.spend(len(slots) * counts[0])
        if not (all(sizes) and (packed := exact_packing.pack(slots, sizes, counts))):
            return None
        items = list(self.items)
        for positions, clusters in zip(self.classes, packed, strict=True):
            only = {name: {name: items[positions[0]].options[name]} for name in clusters}
            for position, name in zip(positions, clusters, strict=True):
                items[position] = items[position]._replace(options=only[name])
        return items

    def _difficulty(self, item: Item) -> tuple[int, int]:
        self.budget.spend(CLUSTER_COST * len(item.options))
        copies = registry.NODE_FIT.copies
        places = sum(copies(self.capacities[name], sets) for name, sets in item.options.items())
        return places, -_pods(item)

    def run(self, finish: Callable[[dict[str, FreeCapacity]], T | None]) -> Found[T] | None:
        saved = {limit: dict(limit.taken) for item in self.items for limit in item.limits}
        found = None
        for _ in self._steps():
            self.budget.spend(STEP_COST)
            banned, depth = next(self.stack[-1], None), len(self.stack) - 1
            if banned is None:
                self.stack.pop()
                self.greedy = False
            elif depth < len(self.order):
                self.stack.append(self._moves(depth, banned))
            elif (rest := finish(self.capacities)) is not None:
                found = Found(dict(self.choices), dict(self.capacities), rest)
                break
            else:
                self.greedy = False
        for limit, taken in saved.items():
            limit.taken = taken
        return found

    def _steps(self) -> Iterator[object]:
        """The first descent always finishes. Only backtracking depends on the budget."""
        while self.greedy:
            yield None
        yield from self.budget.ration(iter(lambda: self.unfinished, False))

    @property
    def unfinished(self) -> bool:
        """Whether there are choices left to try. The bottom of the stack has none."""
        return len(self.stack) > 1

    def _moves(self, depth: int, banned: frozenset[str]) -> Iterator[frozenset[str]]:
        """Make each move in turn, and undo it when resumed. Yields what the next item may skip.

        A cluster that was tried for one child needn't be tried for those identical to it.
        """
        position, identical = self.order[depth]
        item = self.items[position]
        candidates = self._candidates(item, identical, banned)
        self.pods_ahead -= _pods(item)
        for cluster in candidates:
            before = self.capacities[cluster]
            self.budget.spend(cost_of_taking(before, item.options[cluster]))
            taken = registry.NODE_FIT.fit(before, item.options[cluster])
            self.budget.spend(taken.work)
            if taken:
                self.capacities[cluster] = taken.free
                self.choices[position] = cluster, taken.nodes
                for limit in item.limits:
                    limit.add(cluster)
                yield banned if identical > 1 else frozenset()
                for limit in item.limits:
                    limit.add(cluster, -1)
                self.capacities[cluster] = before
                del self.choices[position]
            banned |= {cluster}
        if self.skips and not item.required:
            self.skips -= 1
            yield frozenset(item.options if identical > 1 else ())
            self.skips += 1
        self.pods_ahead += _pods(item)

    def _candidates(self, item: Item, identical: int, banned: frozenset[str]) -> list[str]:
        self.budget.spend(CLUSTER_COST * len(item.options))
        copies = {
            name: count
            for name, pod_sets in item.options.items()
            if name not in banned
            and (count := registry.NODE_FIT.copies(self.capacities[name], pod_sets))
            and all(limit.allows(name) for limit in item.limits)
        }
        overall = self.overall
        for name, count in copies.items() if overall in item.limits else ():
            copies[name] = min(count, overall.per_domain - overall.taken.get(name, 0))
        fresh = sorted((n for name, n in copies.items() if name not in overall.taken), reverse=True)
        most = sum(copies.values()) - sum(fresh[max(overall.maximum - len(overall.taken), 0) :])
        if most < identical - self.skips:
            return []
        if len(copies) == 1:
            return list(copies)
        self.budget.spend(2 * CLUSTER_COST * len(copies))
        if self.pods_ahead == 1:
            self.budget.spend(sum(len(self.capacities[name].buckets) for name in copies))
        return sorted(copies, key=lambda name: self._rank(item, name, copies[name], identical))

    def _rank(self, item: Item, name: str, copies: int, identical: int) -> tuple[object, ...]:
        capacity, pod_sets = self.capacities[name], item.options[name]
        # With a cap for each cluster, filling one is all that can be asked of it.
        filled = capacity.copies(pod_sets) >= self.overall.per_domain
        return (
            sum(1 for limit in item.limits if limit.missing and limit.domain(name) in limit.taken),
            item.scores.get(name, ()),
            -preference(capacity, pod_sets),
            name not in self.overall.taken,
            -preference(capacity, pod_sets, identical),
            tightness(
                capacity,
                pod_sets,
                self.pods_ahead,
                holds_identical=copies >= identical,
                filled=filled,
            ),
            name,
        )


def preference(capacity: FreeCapacity, pod_sets: Sequence[PodSet], copies: int = 1) -> int:
    """How well the cluster meets the preferred node affinity of that many such children."""
    total = 0
    for _, pods, shape in pod_sets:
        if shape.rules.preferred:
            total += capacity.preference(shape, pods * copies)
    return total


def tightness(
    capacity: FreeCapacity,
    pod_sets: Sequence[PodSet],
    pods: int,
    *,
    holds_identical: bool = True,
    filled: bool = False,
) -> tuple[int, int, int]:
    """Sorts first the clusters that fit `pods`, tightest first, then the others, largest first."""
    shapes = [pod_set.shape for pod_set in pod_sets if pod_set.pods]
    scarcest = min(shapes, key=capacity.slots, default=None)
    slots = capacity.slots(scarcest) if scarcest else 0
    if scarcest and scarcest.topology and len(pod_sets) == 1:
        # Room that no domain has enough of is of no use.
        slots = registry.NODE_FIT.copies(capacity, pod_sets) * pod_sets[0].pods
    if not (filled or (holds_identical and slots >= pods)):
        return 1, 0, -slots
    return 0, capacity.tightest(scarcest) if scarcest and pods == 1 else 0, slots


def cost_of_taking(capacity: FreeCapacity, pod_sets: Sequence[PodSet]) -> int:
    """Each pod set goes over the buckets to count its slots, to sort them and to fill them."""
    return len(pod_sets) * (STEP_COST + 3 * len(capacity.buckets))


def _pods(item: Item) -> int:
    return sum(pod_set.pods for pod_set in next(iter(item.options.values()), ()))
