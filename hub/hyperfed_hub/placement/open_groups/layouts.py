"""Decides how many children an open group gets, where they go and how large each is.

A group is open if its manifest doesn't fix its children: it is split automatically, or a
propagation policy divides or duplicates it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.model.records import Child
from hyperfed_hub.placement.budget import CLUSTER_COST, STEP_COST, Budget
from hyperfed_hub.placement.children import added_pods
from hyperfed_hub.placement.chosen_domains import chosen_domains
from hyperfed_hub.placement.open_groups.spread import Selection, select, selections
from hyperfed_hub.placement.proposal import Move
from hyperfed_hub.placement.request import OpenGroup
from hyperfed_hub.placement.search import Limit, cost_of_taking
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.interface import Assignment, NoFit
from hyperfed_hub.policy.division import Counts, Strategy, divide

MOST_CHILDREN = 1000
_FREE_HEADS = 4


@dataclass
class Layout:
    """One try at laying out a group, within one tier of clusters."""

    open: OpenGroup
    ranks: Mapping[str, int]
    capacities: dict[str, FreeCapacity]
    limits: Sequence[Limit]
    clusters: Mapping[str, ClusterSpec]
    uid: str
    budget: Budget

    def __post_init__(self) -> None:
        self.budget.spend(2 * STEP_COST + 2 * CLUSTER_COST * len(self.ranks))
        self.group, self.candidates = self.open.whole.group, self.open.whole.candidates
        placed = sorted((c for c in self.open.children if c.placed), key=lambda c: c.index)
        self.running: dict[str, Child] = {}
        extras = [c for c in placed if self.running.setdefault(c.cluster, c) is not c]
        self.current = {name: child.share or 0 for name, child in self.running.items()}
        ended = [child for child in self.open.children if not child.placed]
        self.total = self.group.divided_pods - sum(child.share or 0 for child in ended)
        # A group that became auto may have several children in a cluster. Only the first grows.
        self.trimmed: list[Move] = []
        for child in extras:
            share = max(min(child.share or 0, self.total - sum(self.current.values())), 0)
            self.total -= share
            if share != child.share:
                local = self.candidates.groups.get(child.cluster, self.group)
                template = local.variant(child.index, share)
                move = Move(self.group, child.index, child.cluster, share, template, child=child)
                self.trimmed.append(move)
        closed = {child.cluster for child in ended}
        closed |= self.candidates.paused if self.open.strategy is None or self.current else set()
        self.usable = [name for name in self.ranks if name not in closed]

    def moves(self) -> list[Move] | None:
        """Return the children to create, resize or drop, and take their pods from `capacities`."""
        strategy = self.open.strategy
        if strategy is Strategy.DUPLICATED:
            chosen = self._duplicated()
            return None if chosen is None else self._moves_to(dict.fromkeys(chosen))
        if self.current and self.total <= 0:
            return self._moves_to({})
        counts = self._divided(strategy) if strategy else self._split()
        return None if counts is None else self._moves_to(counts)

    def _pod_sets(self, cluster: str) -> tuple[PodSet, ...]:
        return self.candidates.groups[cluster].template.pod_sets(self.open.whole.name)

    def _divided_set(self, cluster: str) -> PodSet:
        return self._pod_sets(cluster)[self.candidates.groups[cluster].divided_task]

    @cached_property
    def free(self) -> Counts:
        """How many more pods of the divided task fit in each cluster."""
        free = {c: self.capacities[c].slots(self._divided_set(c).shape) for c in self.usable}
        return dict.fromkeys(self.current, 0) | free

    def _ordered(self, capacity: Mapping[str, int], head: str = "") -> list[str]:
        # An automatic split has tried its home already, as one child.
        head = head or (self.open.whole.home if self.open.strategy and not self.current else "")
        return sorted(
            capacity,
            key=lambda c: (c != head, c not in self.current, self.ranks.get(c, 0), -capacity[c], c),
        )

    def _selections(self, capacity: Mapping[str, int], head: str = "") -> Iterator[Selection]:
        return selections(self._ordered(capacity, head), capacity, self.limits, self.budget)

    def _take(self, cluster: str, pod_sets: Sequence[PodSet]) -> Assignment | NoFit:
        self.budget.spend(cost_of_taking(self.capacities[cluster], pod_sets))
        taken = registry.NODE_FIT.fit(self.capacities[cluster], pod_sets)
        self.budget.spend(taken.work)
        return taken

    def _duplicated(self) -> list[str] | None:
        copies = {c: self.capacities[c].copies(self._pod_sets(c)) for c in self.usable}
        policy = self.candidates.policy
        assert policy is not None
        everywhere = policy.strategy is Strategy.DUPLICATED
        if everywhere and all(limit.maximum == UNLIMITED for limit in self.limits):
            selection = select(self._ordered(copies), self.limits)
        else:
            fitting = {c: n for c, n in copies.items() if self._take(c, self._pod_sets(c))}
            selection = next(self._selections(fitting), None)
        if not (selection and selection.clusters):
            return None
        return selection.clusters if everywhere else selection.clusters[: selection.required or 1]

    def _divided(self, strategy: Strategy) -> Counts | None:
        weights = self.free
        if strategy is Strategy.STATIC:
            assert self.candidates.policy is not None
            weights = self.candidates.policy.weights(self.clusters[name] for name in weights)
        for selection in self._selections(weights):
            chosen = {name: weights[name] for name in selection.clusters}
            if counts := self._overflowing(strategy, chosen):
                return counts
        return None

    def _overflowing(self, strategy: Strategy, weights: Counts) -> Counts | None:
        """Divide the pods rank by rank. A later rank gets only what the earlier ones can't fit."""
        counts: Counts = {}
        ranks = {name: 0 if name in self.current else self.ranks[name] for name in weights}
        for rank in sorted(set(ranks.values())):
            level = {name: weight for name, weight in weights.items() if ranks[name] == rank}
            rest = self.total - sum(counts.values())
            if division := divide(strategy, rest, level, self.current, self.uid):
                return counts | division
            counts |= {c: n for c, w in level.items() if (n := w + self.current.get(c, 0))}
        return None

    def _split(self) -> Counts | None:
        if self.total <= sum(self.current.values()):
            counts, rest = {}, self.total
            for child in sorted(self.running.values(), key=lambda child: child.index):
                counts[child.cluster] = min(self.current[child.cluster], rest)
                rest -= counts[child.cluster]
            return {name: pods for name, pods in counts.items() if pods}
        capacity = {
            c: n + self.current.get(c, 0) for c, n in self.free.items() if n or c in self.current
        }
        if sum(capacity.values()) < self.total:
            return None
        if self.open.children or len(self.group.template.pod_sets()) == 1:
            return self._cover(capacity)
        return self._cover_with_head(capacity)

    def _cover_with_head(self, capacity: Counts) -> Counts | None:
        """Child 0 also carries the other tasks, so each cluster is tried as its home."""
        best: Counts | None = None
        largest = accumulate(sorted(capacity.values(), reverse=True))
        fewest = 1 + sum(pods < self.total for pods in largest)
        if any(limit.domains is None and limit.maximum < fewest for limit in self.limits):
            return None
        for head in self.budget.ration(self._ordered(capacity), free=_FREE_HEADS):
            beside = self._beside_others(head)
            cover = self._cover(capacity | {head: beside}, head) if beside else None
            if cover and (best is None or len(cover) < len(best)):
                best = cover
                if len(best) <= fewest:
                    break
        return best

    def _beside_others(self, cluster: str) -> int:
        pod_sets, divided = self._pod_sets(cluster), self._divided_set(cluster)
        return slots_beside_others(self.capacities[cluster], pod_sets, divided, self.budget)

    def _cover(self, capacity: Counts, head: str = "") -> Counts | None:
        """Share out the pods among as few clusters as possible. `head` must get child 0."""
        covers = [
            counts
            for selection in self._selections(capacity, head)
            if (counts := self._fill(selection, capacity)) and head in ("", next(iter(counts)))
        ]
        if not covers:
            return None
        counts = min(covers, key=len)
        *kept, last = counts
        if last == head or last in self.current:
            return counts
        # The remainder goes where it fits most tightly, which leaves large clusters free.
        for name in sorted(capacity, key=lambda name: (capacity[name], name)):
            suits = counts[last] <= capacity[name] and self.ranks.get(name, 0) <= self.ranks[last]
            if suits and name not in kept:
                self.budget.spend(CLUSTER_COST * len(counts))
                swapped = select([*kept, name], self.limits)
                if swapped and len(swapped.clusters) == len(counts):
                    return {c: counts[c] for c in kept} | {name: counts[last]}
        return counts

    def _fill(self, selection: Selection, capacity: Counts) -> Counts | None:
        clusters = selection.clusters[:MOST_CHILDREN]
        counts = dict.fromkeys(clusters[: selection.required], 1) | self.current
        rest = self.total - sum(counts.values())
        for name in clusters:
            if rest > 0:
                extra = min(rest, capacity[name] - counts.get(name, 0))
                counts[name] = counts.get(name, 0) + extra
                rest -= extra
        return None if rest else counts

    def _moves_to(self, shares: Mapping[str, int | None]) -> list[Move] | None:
        group = self.group
        moves = self.trimmed + [
            Move(group, child.index, name, 0, child.template, child=child)
            for name, child in self.running.items()
            if name not in shares
        ]
        indexes = count(max((child.index for child in self.open.children), default=-1) + 1)
        for name, share in shares.items():
            child = self.running.get(name)
            if child and child.share == share:
                continue
            index = child.index if child else next(indexes)
            if not (move := self._move(name, index, share, child)):
                return None
            moves.append(move)
        return None if all(move.paused for move in moves) else moves

    def _move(self, name: str, index: int, share: int | None, child: Child | None) -> Move | None:
        """Start or resize one child, and take its added pods from `capacities`."""
        template = self.candidates.groups.get(name, self.group).variant(index, share)
        move = Move(self.group, index, name, share, template, child=child)
        if name in self.candidates.paused and not child:
            return move._replace(paused=True)
        pod_sets = added_pods(child, template) if child else move.pod_sets
        if not (taken := self._take(name, pod_sets)):
            return None
        self.capacities[name] = taken.free
        domains = chosen_domains(taken.free.table, pod_sets, taken.nodes)
        return move._replace(hosts=tuple(map(taken.free.hosts, taken.nodes)), domains=domains)


def slots_beside_others(
    capacity: FreeCapacity, pod_sets: Sequence[PodSet], divided: PodSet, budget: Budget
) -> int:
    """How many pods of the divided task fit once the child's other tasks have their nodes."""
    others = [pod_set for pod_set in pod_sets if pod_set != divided]
    budget.spend(cost_of_taking(capacity, others))
    taken = registry.NODE_FIT.fit(capacity, others)
    return taken.free.slots(divided.shape) if taken else 0
