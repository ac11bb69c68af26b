"""Describes one cluster's nodes without their pods, and which of them a pod may use.

A set of nodes is an int with one bit for each node.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from hyperfed.admission import tolerating_extended
from hyperfed.dra.inventory import LAYOUT, PREFIX
from hyperfed.gpu_types import acceptable
from hyperfed.kinds.podsets import PodShape, Ref
from hyperfed.pods import (
    CONDITION_TAINTS,
    HOSTNAME,
    NodeRules,
    NodeTerm,
    Preferences,
    Toleration,
    untolerated,
)
from hyperfed.quantity import is_extended
from hyperfed.selectors import Selector
from hyperfed.topology.tiers import NO_TOPOLOGY, Topology
from hyperfed_hub.cache.card_fit import CardFit
from hyperfed_hub.cache.dra.cluster_devices import NO_DEVICES, ClusterDevices
from hyperfed_hub.cache.dra.node_devices import DeviceAsk, device_ask, node_devices
from hyperfed_hub.model.reports import Amounts, Node

Free = tuple[int, ...]

ALL = -1
MANY = 1 << 62
CACHE_LIMIT = 1024
_NOTHING: Amounts = {}
_INDIFFERENT = ((0, ALL),)


class Ask(NamedTuple):
    """What a pod asks for, in the columns and node sets of one node table."""

    amounts: tuple[tuple[int, int], ...]
    nodes: int
    most_per_node: int
    accelerators: tuple[int, ...]
    levels: tuple[tuple[int, int], ...]
    """Each total weight of its preferred node affinity with the nodes that have it, best first."""
    cards: CardFit | None
    devices: DeviceAsk | None = None

    def per_node(self, free: Free) -> int:
        count = self.most_per_node
        for column, amount in self.amounts:
            if (fits := free[column] // amount) < count:
                count = fits
        if count > 0 and self.devices:
            count = self.devices.per_node(free, count)
        if count > 0 and self.cards:
            return self.cards.room(free, count)
        return count if count > 0 else 0

    def after(self, free: Free, pods: int) -> Free:
        """What is left on a node that takes so many such pods."""
        left = list(free)
        for column, amount in self.amounts:
            left[column] -= amount * pods
        if self.cards:
            self.cards.take(left, pods)
        if self.devices:
            self.devices.take(left, pods)
        return tuple(left)

    def spare(self, free: Free) -> int:
        return sum(free[column] for column in self.accelerators)


# Every cluster keeps an `Ask` for every shape of pod, and like clusters have equal ones.
_shared_ask = lru_cache(maxsize=1 << 13)(Ask)


@lru_cache(maxsize=1 << 12)
def _shared_amounts(*amounts: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    return amounts


def members(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def _grouped(keys: Iterable[Hashable]) -> list[int]:
    """The sets of nodes with equal keys."""
    groups: dict[Hashable, int] = {}
    for position, key in enumerate(keys):
        groups[key] = groups.get(key, 0) | 1 << position
    return list(groups.values())


def _by_name(terms: Iterable[NodeTerm]) -> bool:
    return any(term.fields or any(item.key == HOSTNAME for item in term.labels) for term in terms)


class NodeTable:
    """A cluster's nodes, without their pods. `promised` nodes are those an autoscaler could add."""

    def __init__(
        self,
        nodes: Sequence[Node],
        promised: Sequence[Node] = (),
        tolerates_extended: bool = False,
        topology: Topology = NO_TOPOLOGY,
        devices: ClusterDevices = NO_DEVICES,
    ) -> None:
        self.topology = topology
        self.tolerates_extended = tolerates_extended
        """The cluster's API server has ExtendedResourceToleration."""
        self.nodes = [*nodes, *promised]
        self.real = (1 << len(nodes)) - 1
        self.promised = ((1 << len(promised)) - 1) << len(nodes)
        self.position = {node.name: position for position, node in enumerate(nodes)}
        named = all(node.host == node.name for node in nodes)
        self.by_host = self.position if named else {n.host: p for p, n in enumerate(nodes)}
        self._sizes = _grouped(id(node.allocatable) for node in self.nodes)
        self._classes = _grouped(node.sort for node in self.nodes)
        self.resources = sorted({r for n, _ in self._samples(self._sizes) for r in n.allocatable})
        self.column = {name: column for column, name in enumerate(self.resources)}
        self._reported_devices = devices
        self.devices = node_devices(devices.inventory, tuple(self.resources))
        self._eligible: dict[NodeRules, int] = {}
        self._asks: dict[PodShape, Ask] = {}

    def _samples(self, groups: Iterable[int]) -> Iterator[tuple[Node, int]]:
        return ((self.nodes[nodes.bit_length() - 1], nodes) for nodes in groups)

    def classes(self) -> Iterator[tuple[Node, int]]:
        """The sets of nodes that differ only in their names and sizes, each after one of them."""
        return self._samples(self._classes)

    @cached_property
    def identical(self) -> list[tuple[Node, int]]:
        """As `classes`, but the nodes of each set have the same resources too."""
        return list(self._samples(_grouped((n.sort, id(n.allocatable)) for n in self.nodes)))

    def _alike_to(self, terms: Iterable[NodeTerm]) -> Iterator[tuple[Node, int]]:
        """As `classes`, but with each node on its own if the terms name nodes."""
        each = (1 << position for position in range(len(self.nodes)))
        return self._samples(each if _by_name(terms) else self._classes)

    @cached_property
    def gpu_types(self) -> Mapping[str, int]:
        """The nodes of each GPU type."""
        found: dict[str, int] = {}
        for node, nodes in self.classes():
            if gpu_type := node.gpu_type:
                found[gpu_type] = found.get(gpu_type, 0) | nodes
        return found

    def of_gpu_type(self, rules: NodeRules) -> int:
        """The nodes whose GPU type the rules allow."""
        if rules.gpu_types:
            return sum(self.gpu_types[t] for t in acceptable(rules.gpu_types, self.gpu_types))
        return self.gpu_types.get(rules.gpu_type, 0) if rules.gpu_type else ALL

    def _levels(self, preferred: Preferences) -> tuple[tuple[int, int], ...]:
        levels: dict[int, int] = {}
        for node, nodes in self._alike_to(term for _, term in preferred):
            weight = sum(w for w, term in preferred if term.matches(node.name, node.labels))
            levels[weight] = levels.get(weight, 0) | nodes
        return tuple(sorted(levels.items(), reverse=True))

    def buckets(self, usage: Mapping[str, Amounts]) -> tuple[list[Free], dict[Free, int]]:
        """What is free on each node, and the nodes with each such amount."""
        known: dict[tuple[int, int], Free] = {}
        each: list[Free] = []
        buckets: dict[Free, int] = {}
        for position, node in enumerate(self.nodes):
            used = usage.get(node.name, _NOTHING)
            if (free := known.get(key := (id(node.allocatable), id(used)))) is None:
                free = known[key] = self.free(position, used)
            each.append(free)
            buckets[free] = buckets.get(free, 0) | 1 << position
        return each, buckets

    def free(self, position: int, used: Amounts) -> Free:
        has = self.nodes[position].allocatable
        return tuple(has.get(name, 0) - used.get(name, 0) for name in self.resources)

    @cached_property
    def totals(self) -> Counter[str]:
        """DRA accelerators count under the names that a device plugin would give them."""
        totals: Counter[str] = Counter()
        for node, nodes in self._samples(self._sizes):
            count = (nodes & self.real).bit_count()
            totals.update({name: n * count for name, n in node.allocatable.items() if count})
            if count and LAYOUT in node.allocatable:
                gpus = self.devices.gpus(self.free(nodes.bit_length() - 1, _NOTHING))
                totals.update({name: n * count for name, n in gpus.items()})
        return Counter({name: n for name, n in totals.items() if not name.startswith(PREFIX)})

    def mended(self) -> "NodeTable":
        """The same nodes once every cordon and temporary fault is over."""
        if all(n.ready and not (n.unschedulable or n.taints) for n in self.nodes):
            return self
        nodes = [
            replace(
                node,
                taints=tuple(t for t in node.taints if not t.key.startswith(CONDITION_TAINTS)),
                ready=True,
                unschedulable=False,
            )
            if node.taints or node.unschedulable or not node.ready
            else node
            for node in self.nodes
        ]
        real = self.real.bit_count()
        return NodeTable(
            nodes[:real],
            nodes[real:],
            self.tolerates_extended,
            self.topology,
            self._reported_devices,
        )

    def rules_of(self, shape: PodShape) -> NodeRules:
        return tolerating_extended(shape) if self.tolerates_extended else shape.rules

    @cached_property
    def tainted(self) -> bool:
        """Whether some nodes are set aside for pods with a toleration."""
        taints = (taint for node, _ in self.classes() for taint in node.taints)
        return any(not taint.key.startswith(CONDITION_TAINTS) for taint in taints)

    def eligible(self, rules: NodeRules) -> int:
        if rules not in self._eligible:
            if len(self._eligible) > CACHE_LIMIT:
                self._eligible.clear()
            typed = self.of_gpu_type(rules)
            samples = self._alike_to((NodeTerm(rules.selector), *rules.terms)) if typed else ()
            self._eligible[rules] = sum(
                nodes for node, nodes in samples if nodes & typed and not obstacle(node, rules)
            )
        return self._eligible[rules]

    def selected(self, selector: Selector, terms: Iterable[NodeTerm]) -> int:
        """The usable nodes with these labels that match one of `terms`, if there are any."""
        return self.eligible(NodeRules(selector, tuple(terms), (Toleration(operator="Exists"),)))

    def ask(self, shape: PodShape) -> Ask:
        if known := self._asks.get(shape):
            return known
        if len(self._asks) > CACHE_LIMIT:
            self._asks.clear()
        requests = [pair for pair in shape.requests if pair[0] not in self.devices.extended]
        amounts = _shared_amounts(*[(self.column[r], n) for r, n in requests if r in self.column])
        served = len(amounts) == len(requests)
        extended = [column for column, name in enumerate(self.resources) if is_extended(name)]
        ask = Ask(
            amounts,
            self.eligible(self.rules_of(shape)) if served else 0,
            1 if shape.tags & shape.avoids else MANY,
            # A pod without accelerators is best where the fewest are left to strand.
            tuple(
                [column for column, _ in amounts if column in extended]
                or extended + self.devices.accelerators
            ),
            self._levels(shape.rules.preferred) if shape.rules.preferred else _INDIFFERENT,
            CardFit.of(shape.cards, self.column) if shape.cards else None,
        )
        if shape.claims or len(requests) < len(shape.requests):
            ask = self._with_devices(ask, shape)
        self._asks[shape] = ask = _shared_ask(*ask)
        return ask

    def _with_devices(self, ask: Ask, shape: PodShape) -> Ask:
        nodes, allocated = ask.nodes, self._reported_devices.allocated
        for claim in shape.claims:
            nodes &= self.reaching(claim.shared) if claim.shared else ALL
        devices = device_ask(
            self.devices,
            tuple([claim for claim in shape.claims if claim.shared not in allocated]),
            tuple([pair for pair in shape.requests if pair[0] in self.devices.extended]),
        )
        for node, alike in self._samples(self._sizes) if devices.erring else ():
            if alike & ask.nodes and node.allocatable.get(LAYOUT) in devices.erring:
                nodes = 0
        spare = devices.accelerators or ask.accelerators
        return ask._replace(nodes=nodes, accelerators=tuple(spare), devices=devices)

    def reaching(self, claim: Ref) -> int:
        """The nodes that can use a named claim's devices. All of them, until it is allocated."""
        if not ((rules := self._reported_devices.allocated.get(claim)) and rules.terms):
            return ALL
        samples = self._alike_to(rules.terms)
        return sum(nodes for node, nodes in samples if rules.selects(node.name, node.labels))


def obstacle(node: Node, rules: NodeRules) -> str:
    """Why no pod with these rules can use the node, apart from its GPU type. Empty if they can."""
    if not rules.selects(node.name, node.labels):
        return "outside its node selector or affinity"
    if not node.ready:
        return "not Ready"
    if node.unschedulable:
        return "cordoned"
    taint = untolerated(node.taints, rules.tolerations)
    return f"tainted {taint}" if taint else ""
