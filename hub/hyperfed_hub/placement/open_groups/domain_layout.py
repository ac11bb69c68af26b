"""Lays out an open group whose children must each keep to one domain, or to whole partitions.

The clusters are chosen as for any other group. An automatic split then cuts each cluster's part
into as few children as its domains allow.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count

from hyperfed import marks
from hyperfed.kinds.hyperjob.splitting import may_share_a_cluster
from hyperfed.kinds.podsets import PodSet
from hyperfed.kinds.workload import Group
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.model.records import Child
from hyperfed_hub.placement.budget import CLUSTER_COST
from hyperfed_hub.placement.children import added_pods
from hyperfed_hub.placement.open_groups.layouts import MOST_CHILDREN, Layout
from hyperfed_hub.placement.open_groups.spread import Selection
from hyperfed_hub.placement.proposal import Move
from hyperfed_hub.placement.search import cost_of_taking
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.topology.domains import partition_of
from hyperfed_hub.policy.division import Counts


def keeps_to_domains(group: Group) -> bool:
    """Whether counting free pods isn't enough to divide it."""
    if not (group.open and group.splittable):
        return False
    shape = group.template.pod_sets(group.object_name(0))[group.divided_task].shape
    return split_unit(group) > 1 or any(constraint.hard for constraint in shape.topology)


def shares_clusters(group: Group) -> bool:
    """Whether a cluster may get several of its children."""
    ranked = marks.WORLD in group.template.manifest["metadata"].get("annotations", {})
    several = group.auto and may_share_a_cluster(group.template.spec, has_torch=ranked)
    return several and keeps_to_domains(group)


def split_unit(group: Group) -> int:
    """The number of pods of which each child of an automatic split gets a multiple."""
    if not group.split:
        return 1
    partition = partition_of(group.template.pod_sets()[group.divided_task].shape)
    return group.split.unit if group.split.unit > 1 or not partition else partition.size


def _largest(most: int, fits: Callable[[int], object]) -> int:
    """The largest number up to `most` that fits, or 0."""
    low, high = 0, most
    while low < high:
        middle = high if high == most else (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


class DomainLayout(Layout):
    @cached_property
    def _unit(self) -> int:
        return max(map(split_unit, self.candidates.locals))

    def _cap(self, cluster: str) -> int:
        """How many more children the cluster may get."""
        single = not shares_clusters(self.candidates.groups[cluster])
        own = sum(child.cluster == cluster for child in self.open.children if child.placed)
        limits = (x.per_domain - x.taken.get(x.domain(cluster), 0) for x in self.limits)
        return max(min(*limits, 1 if single else UNLIMITED) - own, 0)

    def _portions(self, cluster: str, capacity: FreeCapacity, children: int) -> list[int]:
        """The largest sizes that this many children with only the divided task could have."""
        self.budget.spend(CLUSTER_COST + len(capacity.buckets))
        portions = registry.NODE_FIT.portions(capacity, self._divided_set(cluster).shape)
        return [pods - pods % self._unit for pods in portions[:children] if pods >= self._unit]

    @cached_property
    def free(self) -> Counts:
        free = {c: sum(self._portions(c, self.capacities[c], self._cap(c))) for c in self.usable}
        for name, child in self.running.items():
            # An automatic split has grown its children already.
            if self.open.strategy:
                free[name] = self._growth(child, self.total) if name in free else 0
        return free

    def moves(self) -> list[Move] | None:
        if self.open.strategy:
            return super().moves()
        placed = sorted((c for c in self.open.children if c.placed), key=lambda c: c.index)
        lacking = self.group.divided_pods - sum(c.share or 0 for c in self.open.children)
        if lacking < 0:
            return list(self._shrunk(placed, -lacking))
        moves = []
        for child in placed:
            if lacking and child.cluster in self.usable and (more := self._growth(child, lacking)):
                share = (child.share or 0) + more
                if move := self._move(child.cluster, child.index, share, child):
                    moves.append(move)
                    lacking -= more
        # Only whole units are shared out. The last child then gives back what is too much.
        self.total = lacking + -lacking % self._unit
        self.current = dict.fromkeys(self.running, 0)
        counts = self._split() if lacking else {}
        added = None if counts is None else self._children(counts, self.total - lacking)
        return None if added is None else moves + added

    def _shrunk(self, placed: Sequence[Child], excess: int) -> Iterator[Move]:
        """Volcano can't change the partitions of a job, so such a child goes whole.

        If that takes too much, the group then grows again.
        """
        for child in reversed(placed):
            if excess > 0:
                share = max((child.share or 0) - excess, 0) if self._resizable else 0
                excess -= (child.share or 0) - share
                local = self.candidates.groups.get(child.cluster, self.group)
                template = local.variant(child.index, share) if share else child.template
                yield Move(self.group, child.index, child.cluster, share, template, child=child)

    @property
    def _resizable(self) -> bool:
        return "partitionPolicy" not in self.group.template.spec["tasks"][self.group.divided_task]

    def _growth(self, child: Child, most: int) -> int:
        """How many pods a running child can add in its own domain."""
        local, share = self.candidates.groups[child.cluster], child.share or 0

        def fits(more: int) -> object:
            added = added_pods(child, local.variant(child.index, share + more))
            return self._take(child.cluster, added)

        return _largest(most, fits) if self._resizable else 0

    def _first_child(self, cluster: str, most: int) -> int:
        """The most pods of the divided task that fit beside the other tasks, in child 0."""
        largest = sum(self._portions(cluster, self.capacities[cluster], 1))

        def fits(units: int) -> object:
            return self._take(cluster, self._with_others(cluster, units * self._unit))

        return _largest(min(most, largest) // self._unit, fits) * self._unit

    def _with_others(self, cluster: str, pods: int) -> list[PodSet]:
        divided = self._divided_set(cluster)
        return [s._replace(pods=pods) if s == divided else s for s in self._pod_sets(cluster)]

    def _beside_others(self, cluster: str) -> int:
        first = self._first_child(cluster, self.total)
        pod_sets, capacity = self._with_others(cluster, first), self.capacities[cluster]
        self.budget.spend(cost_of_taking(capacity, pod_sets))
        if not (first and (taken := registry.NODE_FIT.fit(capacity, pod_sets))):
            return 0
        return first + sum(self._portions(cluster, taken.free, self._cap(cluster) - 1))

    def _fill(self, selection: Selection, capacity: Counts) -> Counts | None:
        counts = dict.fromkeys(selection.clusters[: selection.required], self._unit) | self.current
        rest = self.total - sum(counts.values())
        for name in selection.clusters:
            if (extra := min(rest, capacity[name] - counts.get(name, 0))) > 0:
                counts[name] = counts.get(name, 0) + extra
                rest -= extra
        return None if rest else counts

    def _children(self, counts: Mapping[str, int], excess: int) -> list[Move] | None:
        indexes = count(max((child.index for child in self.open.children), default=-1) + 1)
        moves, left = list[Move](), Counter(counts)
        left[next(reversed(+left), "")] -= excess
        for name in counts:
            while left[name]:
                index, wanted = next(indexes), left[name] + -left[name] % self._unit
                if index:
                    most = sum(self._portions(name, self.capacities[name], 1))
                else:
                    most = self._first_child(name, wanted)
                share = min(most, left[name])
                move = share and self._move(name, index, share, None)
                if not move or index >= MOST_CHILDREN:
                    return None
                moves.append(move)
                left[name] -= share
        return moves
