"""Predicts which victims of a preemption can stay, without planning again for each.

It starts from one placement of the preemptor, and puts the victims back one at a time. The
preemptor's pods that are in a victim's way move to other nodes of the same cluster. The work for
each victim depends only on its own size, which keeps a preemption of thousands about linear.
"""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import sub
from typing import NamedTuple

from hyperfed.kinds.podsets import PodShape
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import Free, members
from hyperfed_hub.model.reports import Amounts, AttemptId
from hyperfed_hub.placement.proposal import Move


class _Node(NamedTuple):
    free: Free
    before: Free
    """What is free without the preemptor's pods."""
    pods: tuple[PodShape, ...] = ()
    """The preemptor's."""
    staying: frozenset[PodShape] = frozenset()
    """The victims' pods that were put back, if they have host ports or anti-affinity."""


class Reprieve:
    def __init__(
        self,
        clusters: Mapping[str, ClusterInfo],
        capacities: Mapping[str, FreeCapacity],
        moves: Iterable[Move],
    ) -> None:
        """`capacities` are without the victims, and `moves` place the preemptor in them."""
        self._clusters: dict[str, _Cluster] = {}
        for move in moves:
            if (name := move.cluster) not in self._clusters:
                self._clusters[name] = _Cluster(clusters[name], capacities[name])
            for pod_set, hosts in zip(move.pod_sets, move.hosts, strict=False):
                for part in move.domains.narrowed(pod_set):
                    self._clusters[name].add(part.shape, hosts)

    def put_back(self, attempts: Mapping[str, Sequence[AttemptId]]) -> bool:
        """Let a victim's attempts, given by cluster, stay if the preemptor fits beside them."""
        changes = []
        for name, ids in attempts.items():
            if cluster := self._clusters.get(name):
                if (changed := cluster.with_attempts(ids)) is None:
                    return False
                changes.append((cluster, changed))
        for cluster, changed in changes:
            cluster.commit(changed)
        return True


class _Cluster:
    """Nodes go by their position in the cluster's node table."""

    def __init__(self, info: ClusterInfo, capacity: FreeCapacity) -> None:
        self._info, self._capacity, self._table = info, capacity, capacity.table
        self._nodes = {
            position: _Node(free, free)
            for free, bucket in capacity.buckets.items()
            for position in members(bucket & capacity.table.real)
        }
        self._maybe_open: dict[PodShape, list[int]] = {}
        """Every node that can take such a pod, and some that no longer can."""

    def add(self, shape: PodShape, hosts: Mapping[str, int]) -> None:
        """Put such pods on those of `hosts` that their node rules allow."""
        allowed = self._table.ask(shape).nodes
        for host, count in hosts.items():
            position = self._table.by_host[host]
            for _ in range(count if allowed >> position & 1 else 0):
                self._nodes[position] = self._with_pod(self._nodes[position], shape)

    def commit(self, changed: Mapping[int, _Node]) -> None:
        self._nodes.update(changed)
        for positions in self._maybe_open.values():
            positions += changed

    def with_attempts(self, ids: Iterable[AttemptId]) -> dict[int, _Node] | None:
        """The nodes that change if these stay, or None if the preemptor then doesn't fit."""
        changed: dict[int, _Node] = {}
        nodes = ChainMap(changed, self._nodes)
        # Between the steps of a plan, a victim may have ended.
        for id_ in filter(self._info.assumed.__contains__, ids):
            shapes = (pod_set.shape for pod_set in self._info.assumed[id_].pod_sets)
            repelling = {shape for shape in shapes if shape.tags or shape.avoids}
            for position, used in self._usage(id_):
                if node := nodes.get(position):
                    # `_displace` works out what is free.
                    before = tuple(map(sub, node.before, self._columns(used)))
                    changed[position] = _Node(before, before, node.pods, node.staying | repelling)
        displaced = [pod for position in changed for pod in self._displace(changed, position)]
        for shape, count in Counter(displaced).items():
            if not self._relocate(changed, shape, count):
                return None
        return changed

    def _usage(self, id_: AttemptId) -> Iterator[tuple[int, Amounts]]:
        """What an attempt uses on each node, and what is reserved for its unbound pods."""
        report, assumed = self._info.children.get(id_), self._info.assumed[id_]
        for name, used in report.usage.items() if report else ():
            yield self._table.position.get(name, -1), used
        for (_, left, shape), hosts in zip(assumed.unbound(report), assumed.hosts, strict=False):
            for host, most in hosts.items() if left else ():
                left -= (count := min(most, left))
                used = {resource: amount * count for resource, amount in shape.requests}
                yield self._table.by_host.get(host, -1), used

    def _displace(self, changed: dict[int, _Node], position: int) -> Iterator[PodShape]:
        """Take the preemptor's pods off a node, and yield those that don't fit on it again."""
        _, before, pods, staying = changed[position]
        node = _Node(before, before, (), staying)
        for shape in pods:
            if self._takes(node, shape):
                node = self._with_pod(node, shape)
            else:
                yield shape
        changed[position] = node

    def _relocate(self, changed: dict[int, _Node], shape: PodShape, count: int) -> bool:
        if shape not in self._maybe_open:
            self._maybe_open[shape] = list(self._nodes)
        positions, usable = self._maybe_open[shape], self._capacity.usable(shape)
        still_open = []
        while count and positions:
            position = positions.pop()
            if not (usable >> position & 1 and self._takes(self._nodes[position], shape)):
                continue
            still_open.append(position)
            while count and self._takes(
                node := changed.get(position, self._nodes[position]), shape
            ):
                changed[position] = self._with_pod(node, shape)
                count -= 1
        positions += still_open
        return not count

    def _columns(self, amounts: Amounts) -> Iterator[int]:
        return (amounts.get(resource, 0) for resource in self._table.resources)

    def _takes(self, node: _Node, shape: PodShape) -> bool:
        others = (*node.pods, *node.staying) if shape.tags or shape.avoids else ()
        return self._table.ask(shape).per_node(node.free) > 0 and not any(
            shape.tags & other.avoids or shape.avoids & other.tags for other in others
        )

    def _with_pod(self, node: _Node, shape: PodShape) -> _Node:
        free = self._table.ask(shape).after(node.free, 1)
        return _Node(free, node.before, (*node.pods, shape), node.staying)
