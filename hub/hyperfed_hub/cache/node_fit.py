"""Holds the free capacity of one cluster's nodes, and counts or takes room for pods in it.

A set of nodes is an int with one bit for each node. Nodes with the same free amounts form one
bucket, so the work grows with the variety of a cluster rather than with its size.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

from hyperfed.admission import tolerating_extended
from hyperfed.dra.inventory import LAYOUT, PREFIX
from hyperfed.gpu_types import acceptable
from hyperfed.kinds.podsets import PodSet, PodShape, Ref
from hyperfed.pods import HOSTNAME, NodeRules, NodeTerm, Preferences, Toleration, untolerated
from hyperfed.quantity import is_extended
from hyperfed.selectors import Selector
from hyperfed.topology.tiers import NO_TOPOLOGY, Topology
from hyperfed_hub.cache.card_fit import CardFit
from hyperfed_hub.cache.dra.cluster_devices import NO_DEVICES, ClusterDevices
from hyperfed_hub.cache.dra.node_devices import DeviceAsk, device_ask, node_devices
from hyperfed_hub.cache.kueue_quota import KueueQuota
from hyperfed_hub.model.kueue import FlavorAssignment
from hyperfed_hub.model.reports import Amounts, Node

Free = tuple[int, ...]
NodeAssignment = tuple[tuple[int, int], ...]
"""Where the pods of one pod set go: sets of nodes, each with the number of pods on every one."""

ALL = -1
_MANY = 1 << 62
_CACHE_LIMIT = 1024
_NOTHING: Amounts = {}
_TEMPORARY_TAINTS = "node.kubernetes.io/"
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


def members(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def _first(nodes: int, count: int) -> int:
    if count >= nodes.bit_count():
        return nodes
    rest = nodes
    for _ in range(count):
        rest &= rest - 1
    return nodes ^ rest


def move(buckets: dict[Free, int], nodes: int, old: Free, new: Free) -> None:
    if left := buckets.pop(old) & ~nodes:
        buckets[old] = left
    buckets[new] = buckets.get(new, 0) | nodes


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
                taints=tuple(t for t in node.taints if not t.key.startswith(_TEMPORARY_TAINTS)),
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
        return any(not taint.key.startswith(_TEMPORARY_TAINTS) for taint in taints)

    def eligible(self, rules: NodeRules) -> int:
        if rules not in self._eligible:
            if len(self._eligible) > _CACHE_LIMIT:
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
        if len(self._asks) > _CACHE_LIMIT:
            self._asks.clear()
        requests = [pair for pair in shape.requests if pair[0] not in self.devices.extended]
        amounts = tuple((self.column[r], n) for r, n in requests if r in self.column)
        served = len(amounts) == len(requests)
        extended = [column for column, name in enumerate(self.resources) if is_extended(name)]
        ask = Ask(
            amounts,
            self.eligible(self.rules_of(shape)) if served else 0,
            1 if shape.tags & shape.avoids else _MANY,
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
        self._asks[shape] = ask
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


class FreeCapacity:
    """The free capacity of a cluster. It never changes: taking from it makes a new one."""

    __slots__ = ("__weakref__", "_marks", "_slots", "buckets", "quota", "table")

    def __init__(
        self,
        table: NodeTable,
        buckets: Mapping[Free, int],
        marks: Mapping[tuple[bool, Hashable], int] | None = None,
        quota: KueueQuota | None = None,
    ) -> None:
        self.table = table
        self.quota = quota
        """What the cluster's Kueue has left. It limits only the pods that have a LocalQueue."""
        self.buckets = buckets
        # The nodes with a pod that has a tag (True) or avoids it (False). A shared claim
        # counts as a tag of the pods that were first to get its devices.
        self._marks = marks or {}
        self._slots: dict[PodShape, int] = {}

    @classmethod
    def empty(cls, table: NodeTable) -> "FreeCapacity":
        return cls(table, table.buckets({})[1])

    def _with(
        self, buckets: Mapping[Free, int], marks: Mapping[tuple[bool, Hashable], int]
    ) -> "FreeCapacity":
        return FreeCapacity(self.table, buckets, marks, self.quota)

    def under(self, quota: KueueQuota) -> "FreeCapacity":
        return FreeCapacity(self.table, self.buckets, self._marks, quota)

    def equals(self, other: "FreeCapacity") -> bool:
        mine, others = (self.buckets, self._marks), (other.buckets, other._marks)
        return self.table is other.table and mine == others and self.quota == other.quota

    def without(self, nodes: int) -> "FreeCapacity":
        if not nodes:
            return self
        left = {free: bucket & ~nodes for free, bucket in self.buckets.items() if bucket & ~nodes}
        return self._with(left, self._marks)

    def plus(self, other: "FreeCapacity", nodes: int) -> "FreeCapacity":
        """Adds `nodes`, which this lacks, with what is free on them in `other`."""
        buckets = dict(self.buckets)
        for free, bucket in other.buckets.items():
            if bucket & nodes:
                buckets[free] = buckets.get(free, 0) | bucket & nodes
        return self._with(buckets, self._marks)

    def ask(self, shape: PodShape) -> Ask:
        """As the table's, but without the shared claims that earlier pods have got devices for."""
        if shape.claims and self._marks:
            unmet = (claim for claim in shape.claims if (True, claim.shared) not in self._marks)
            shape = shape._replace(claims=tuple(unmet))
        return self.table.ask(shape)

    def reaching(self, claim: Ref) -> int:
        return self.table.reaching(claim) & self._marks.get((True, claim), ALL)

    def usable(self, shape: PodShape) -> int:
        if shape.local_queue and self.quota:
            flavors = (each for each, pods in self.quota.room(shape) if pods)
            return reduce(or_, (self.usable(each.shape) for each in flavors), 0)
        nodes = self.table.ask(shape).nodes
        if self._marks:
            for mark in (*((True, t) for t in shape.avoids), *((False, t) for t in shape.tags)):
                nodes &= ~self._marks.get(mark, 0)
            for claim in shape.claims:
                nodes &= self._marks.get((True, claim.shared), ALL)
        return nodes

    def openings(self, shape: PodShape, within: int = ALL) -> Iterator[tuple[Free, int, int]]:
        """Each bucket that can take the pod: its amounts, usable nodes, and pods for each."""
        ask, usable = self.ask(shape), self.usable(shape) & within
        if ask.devices and ask.devices.shared:
            usable = self._roomiest(ask, usable)
        for free, bucket in self.buckets.items() if usable else ():
            if (nodes := bucket & usable) and (each := ask.per_node(free)):
                yield free, nodes, each

    def _roomiest(self, ask: Ask, usable: int) -> int:
        """The one node for pods that share a claim. Other pod sets may have to join them there."""
        buckets = ((free, bucket & usable) for free, bucket in self.buckets.items())
        each = ((-ask.per_node(free), _first(nodes, 1)) for free, nodes in buckets if nodes)
        return min(each, default=(0, 0))[1]

    def slots(self, shape: PodShape) -> int:
        """How many such pods fit."""
        slots = self._slots.get(shape)
        if slots is None:
            slots = self.slots_among(shape, ALL)
            if len(self._slots) > _CACHE_LIMIT:
                self._slots.clear()
            self._slots[shape] = slots
        return slots

    def slots_among(self, shape: PodShape, within: int) -> int:
        if shape.local_queue and self.quota:
            # All pods of a pod set get the same flavors.
            room = self.quota.room(shape)
            return max((min(self.slots_among(a.shape, within), n) for a, n in room), default=0)
        return sum(nodes.bit_count() * each for _, nodes, each in self.openings(shape, within))

    def preference(self, shape: PodShape, pods: int) -> int:
        """The weights of their preferred node affinity that these pods would get, added up."""
        total = 0
        for weight, level in self.table.ask(shape).levels:
            if weight and pods:
                here = min(pods, self.slots_among(shape, level))
                total, pods = total + weight * here, pods - here
        return total

    def copies(self, pod_sets: Iterable[PodSet]) -> int:
        """At most this many such children fit; exactly this many, if all their pods are alike."""
        wanted: dict[PodShape, int] = {}
        for pod_set in pod_sets:
            if pod_set.pods:
                wanted[pod_set.shape] = wanted.get(pod_set.shape, 0) + pod_set.pods
        return min((self.slots(shape) // pods for shape, pods in wanted.items()), default=_MANY)

    def tightest(self, shape: PodShape) -> int:
        """The accelerators that are free on the node which one such pod would get."""
        ask = self.table.ask(shape)
        return min((ask.spare(free) for free, _, _ in self.openings(shape)), default=_MANY)

    def fill(
        self, shape: PodShape, pods: int, within: int = ALL, most_per_node: int = _MANY
    ) -> tuple["FreeCapacity", NodeAssignment, int]:
        """Assigns as many of `pods` as fit, and also returns how many didn't.

        The nodes that they prefer go first, and among equals the fullest.
        """
        if shape.local_queue and self.quota:
            if not (best := self._flavors(self.quota, shape, pods, within)):
                return self, (), pods
            flavors, most = best
            rest, nodes_taken, left = self.fill(flavors.shape, most, within, most_per_node)
            return (
                rest.under(self.quota.taking(flavors, most - left)),
                nodes_taken,
                pods - most + left,
            )
        ask, assignment, buckets = self.ask(shape), [], dict(self.buckets)
        if shared := ask.devices.shared if ask.devices else ():
            within = self._roomiest(ask, self.usable(shape) & within)
        for sort, (_, level) in product((self.table.real, self.table.promised), ask.levels):
            part = sort & level & within
            openings = self.openings(shape, part) if pods and part else ()
            for free, nodes, fits in sorted(openings, key=lambda o: (ask.spare(o[0]), o[2], o[0])):
                each = min(fits, most_per_node)
                while nodes and pods:
                    each = min(each, pods)
                    chosen = _first(nodes, pods // each)
                    move(buckets, chosen, free, ask.after(free, each))
                    assignment.append((chosen, each))
                    pods -= each * chosen.bit_count()
                    nodes ^= chosen
        marks = self._marked(shape, assignment)
        if shared and assignment:
            marks = {**marks, **{(True, claim): within for claim in shared}}
        return self._with(buckets, marks), tuple(assignment), pods

    def _flavors(
        self, quota: KueueQuota, shape: PodShape, pods: int, within: int = ALL
    ) -> tuple[FlavorAssignment, int] | None:
        """The first flavors that take all the pods, or else the most, and how many they take."""
        room = ((a, min(pods, n, self.slots_among(a.shape, within))) for a, n in quota.room(shape))
        return max(
            room, key=lambda each: (each[1], self.preference(each[0].shape, each[1])), default=None
        )

    def _marked(
        self, shape: PodShape, assignment: Iterable[tuple[int, int]]
    ) -> Mapping[tuple[bool, Hashable], int]:
        if not (shape.tags or shape.avoids):
            return self._marks
        marks, taken = dict(self._marks), sum(nodes for nodes, _ in assignment)
        for mark in (*((True, t) for t in shape.tags), *((False, t) for t in shape.avoids)):
            marks[mark] = marks.get(mark, 0) | taken
        return marks

    def marking(self, shape: PodShape, nodes: int) -> "FreeCapacity":
        """Notes such pods on `nodes` for anti-affinity. Their requests are counted already."""
        return self._with(self.buckets, self._marked(shape, [(nodes, 1)]))

    def reserve(self, shape: PodShape, pods: int, later: "FreeCapacity") -> "FreeCapacity":
        """Reserves for pods that fit only `later`: what is free, then the emptiest other nodes."""
        if shape.local_queue and self.quota and later.quota:
            if not (best := later._flavors(later.quota, shape, pods)):
                return self
            return self.reserve(best[0].shape, pods, later).under(self.quota.taking(best[0], pods))
        capacity, _, left = self.fill(shape, pods)
        ask, closed = self.table.ask(shape), 0
        gains = [
            (free, bucket & nodes, each - ask.per_node(free))
            for _, nodes, each in later.openings(shape)
            for free, bucket in self.buckets.items()
            if bucket & nodes and each > ask.per_node(free)
        ]
        gains.sort(key=lambda gain: -min(gain[0][c] / amount for c, amount in ask.amounts))
        for _, nodes, gain in gains:
            if left > 0:
                chosen = _first(nodes, -(-left // gain))
                closed |= chosen
                left -= gain * chosen.bit_count()
        return capacity.without(closed)

    def hosts(self, assignment: NodeAssignment) -> dict[str, int]:
        table = self.table
        return {
            table.nodes[position].host: each
            for nodes, each in assignment
            for position in members(nodes & table.real)
        }

    def amounts(self, resource: str, within: int) -> list[tuple[int, int]]:
        """What is free of a resource, as amounts and how many of the nodes have each."""
        column, devices = self.table.column.get(resource), self.table.devices
        supplied = resource in devices.extended
        return [
            (
                (0 if column is None else max(free[column], 0))
                + (devices.supply(free, resource) if supplied else 0),
                (bucket & within).bit_count(),
            )
            for free, bucket in self.buckets.items()
            if bucket & within
        ]

    def total(self, resource: str, within: int) -> int:
        """What is free of one of the table's `totals`, whether or not it takes a claim."""
        column, devices = self.table.column.get(resource), self.table.devices
        by_dra = resource in devices.charged
        return sum(
            (
                (0 if column is None else max(free[column], 0))
                + (devices.gpus(free)[resource] if by_dra else 0)
            )
            * (bucket & within).bit_count()
            for free, bucket in self.buckets.items()
        )
