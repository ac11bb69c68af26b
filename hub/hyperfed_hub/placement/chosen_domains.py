"""Names the domains in which the planner has put a child's pods, so that they can be kept there.

A child is packed into the lowest tier that holds it, but is held only to the widest domain that
its constraint allows. That leaves the most room for replacement pods and for growth.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed.pods import HOSTNAME
from hyperfed.selectors import Requirement, Selector
from hyperfed.topology.constraints import Constraint
from hyperfed.topology.partitions import Partitions
from hyperfed.topology.tiers import Tier
from hyperfed_hub.cache.node_fit import NodeAssignment
from hyperfed_hub.cache.node_table import ALL, NodeTable, members
from hyperfed_hub.model.records import Child, changed
from hyperfed_hub.model.text import counted
from hyperfed_hub.plugins.topology.domains import (
    name_of,
    partition_of,
    tiers_of,
    unconstrained,
    widest,
)

_SPARE_NODES = 128
"""A pod is held to a HyperNode by a list of nodes: those reserved for it, and this many others."""
_SPARE_FOR_PARTITIONS = 2048
"""The same for all partitions of a pod set together, whose lists share one annotation."""
_NAMES_KEPT = 16


class ChosenDomains(NamedTuple):
    names: tuple[str, ...] = ()
    """As users read them."""
    required_nodes: Mapping[str, Selector] = {}
    partitions: Mapping[str, Partitions] = {}

    def narrowed(self, pod_set: PodSet) -> Iterator[PodSet]:
        """Yield the pod set in parts, each with the node rules that keep it in its domain."""
        name, left, shape = pod_set
        table, parts = self.partitions.get(name), dict[Selector, int]()
        for position, count in table.runs if table else ():
            assert table is not None
            pods, domain = min(left, count * table.size), table.domains[position]
            parts[domain], left = parts.get(domain, 0) + pods, left - pods
        for domain, pods in (parts | {(): left}).items():
            if added := self.required_nodes.get(name, ()) + domain:
                rules = replace(shape.rules, selector=shape.rules.selector + added)
                yield from [PodSet(name, pods, shape._replace(rules=rules))] if pods else ()
            elif pods or not parts:
                yield pod_set._replace(pods=pods)


NO_DOMAINS = ChosenDomains()


def chosen_domains(
    table: NodeTable, pod_sets: Sequence[PodSet], nodes: Sequence[NodeAssignment]
) -> ChosenDomains:
    if not any(pod_set.shape.topology for pod_set in pod_sets):
        return NO_DOMAINS
    return _Chooser(table, pod_sets, nodes).chosen()


def knows_nodes(child: Child) -> bool:
    """Whether the record has all that holds its pods to their GPU type and their domains.

    It may not for an attempt that was adopted, or that an earlier release placed. A pod template
    that is made from such a record would let the pods run anywhere.
    """
    if child.template.gpu_pod_sets and not child.gpu_nodes:
        return False
    for name, _, shape in child.template.pod_sets(child.name):
        for each in shape.topology:
            if each.hard and name not in (child.partitions if each.size else child.required_nodes):
                return False
    return True


def as_held(child: Child) -> list[PodSet]:
    """Its pod sets as the member's scheduler sees them: with node rules, and without a queue."""
    domains = ChosenDomains((), child.required_nodes, child.partitions)
    return [
        part._replace(shape=part.shape._replace(topology=(), local_queue=None))
        for pod_set in child.template.pod_sets(child.name)
        for part in domains.narrowed(pod_set)
    ]


def with_domains_around(child: Child, table: NodeTable, nodes: Iterable[str]) -> Child:
    """Recover the domains of an adopted child from the nodes of its pods, as far as they tell."""
    used = sum(1 << table.position[name] for name in nodes if name in table.position)
    pod_sets = [
        PodSet(name, pods, shape._replace(topology=tuple(c for c in shape.topology if not c.size)))
        for name, pods, shape in child.template.pod_sets(child.name)
    ]
    found = chosen_domains(table, pod_sets, [((used, 1),)] * len(pod_sets)) if used else NO_DOMAINS
    required = {**found.required_nodes, **child.required_nodes}
    return changed(child, required_nodes=required, domains=found.names)


def with_added_partitions(child: Child, added: ChosenDomains) -> dict[str, Partitions]:
    """The partitions of a running child, followed by those that an edit adds."""
    tables = dict(child.partitions)
    for pod_set in child.template.pod_sets(child.name) if tables else ():
        old, new = tables.get(pod_set.name), added.partitions.get(pod_set.name)
        if old and new:
            kept = -(-max(pod_set.pods, child.pods_of(pod_set)) // old.size)
            each = [old.domain_of(partition) for partition in range(kept)]
            each += [new.domains[position] for position, count in new.runs for _ in range(count)]
            tables[pod_set.name] = Partitions.of(old.size, old.pod_index, each)
    return tables


class _Chooser:
    def __init__(
        self, table: NodeTable, pod_sets: Sequence[PodSet], nodes: Sequence[NodeAssignment]
    ) -> None:
        self._table, self._pod_sets, self._nodes = table, pod_sets, nodes
        self._within = [ALL] * len(pod_sets)
        self._names: dict[str, None] = {}
        self._required: dict[str, Selector] = {}
        self._partitions: dict[str, Partitions] = {}

    def chosen(self) -> ChosenDomains:
        groups: dict[Hashable, tuple[Constraint, list[int]]] = {}
        for position, pod_set in enumerate(self._pod_sets):
            for constraint in pod_set.shape.topology:
                groups.setdefault(constraint.key, (constraint, []))[1].append(position)
        # Pod sets without pods come last, as they take what the others have left open.
        for constraint, positions in sorted(
            groups.values(), key=lambda group: (bool(group[0].size), not self._used(group[1]))
        ):
            if not constraint.size:
                self._hold(constraint, positions)
            elif constraint.hard:
                self._hold_partitions(constraint, positions)
        names = list(self._names)
        more = [f"{len(names) - _NAMES_KEPT} more"] if len(names) > _NAMES_KEPT else []
        return ChosenDomains((*names[:_NAMES_KEPT], *more), self._required, self._partitions)

    def _used(self, positions: Sequence[int]) -> int:
        used = 0
        for nodes, _ in chain.from_iterable(self._nodes[position] for position in positions):
            used |= nodes
        return used

    def _eligible(self, position: int) -> int:
        shape = unconstrained(self._pod_sets[position]).shape
        return self._table.ask(shape).nodes & self._within[position]

    def _around(self, constraint: Constraint, nodes: int) -> list[tuple[Tier, int]]:
        """The allowed domains that have all of these nodes, the tightest first."""
        return [
            (tier, domain)
            for tier in tiers_of(self._table, constraint)
            for domain in widest(self._table, (tier,))
            if nodes and domain & nodes == nodes
        ]

    def _largest(self, constraint: Constraint, position: int) -> int:
        """A domain for a pod set that has no pods yet. An autoscaler or an edit may add some."""
        domains, eligible = self._domains(constraint), self._eligible(position)
        return max(domains, key=lambda nodes: (nodes & eligible).bit_count(), default=0)

    def _domains(self, constraint: Constraint) -> Sequence[int]:
        return widest(self._table, tiers_of(self._table, constraint))

    def _name(self, tier: Tier, domain: int) -> str:
        noun = "HyperNode" if tier.of_hypernodes and not tier.names else tier.noun
        return f"{noun} {name_of(self._table, tier, domain)}"

    def _hold(self, constraint: Constraint, positions: Sequence[int]) -> None:
        used = self._used(positions)
        around = self._around(constraint, used or self._largest(constraint, positions[0]))
        if not constraint.hard:
            if used:
                text = f"{self._name(*around[0])} (preferred)" if around else "no single domain"
                self._names[text] = None
            return
        if not around:
            return
        tight, wide = self._name(*around[0]), self._name(*around[-1])
        self._names[wide if tight == wide else f"{tight} (held to {wide})"] = None
        for position in positions:
            name = self._pod_sets[position].name
            selector = self._selector(*around[-1], used, self._eligible(position), _SPARE_NODES)
            self._required[name] = self._required.get(name, ()) + selector
            self._within[position] &= around[-1][1]

    def _hold_partitions(self, constraint: Constraint, positions: Sequence[int]) -> None:
        """Pod sets that share partitions have equal numbers in each domain, so one is counted."""
        sizes = {p: partition_of(self._pod_sets[p].shape) or constraint for p in positions}
        lead = max(positions, key=lambda position: self._pod_sets[position].pods)
        pods = {
            domain: count
            for domain in self._domains(constraint)
            if (count := sum((n & domain).bit_count() * each for n, each in self._nodes[lead]))
        }
        size, used, eligible = sizes[lead].size, self._used(positions), self._eligible(lead)
        order = [domain for domain, count in pods.items() for _ in range(count // size)]
        order += [domain for domain, count in pods.items() if count % size]
        if not (order := order or list(filter(None, [self._largest(constraint, lead)]))):
            return
        spare, selectors = min(_SPARE_NODES, _SPARE_FOR_PARTITIONS // (len(pods) or 1)), {}
        for domain in dict.fromkeys(order):
            tier, _ = self._around(constraint, domain)[-1]
            selectors[domain] = self._selector(tier, domain, used & domain, eligible, spare)
            if count := -(-pods.get(domain, 0) // size):
                self._names[f"{self._name(tier, domain)} ({counted(count, 'partition')})"] = None
        each = [selectors[domain] for domain in order]
        for position, own in sizes.items():
            self._partitions[self._pod_sets[position].name] = Partitions.of(
                own.size, own.pod_index, each
            )

    def _selector(self, tier: Tier, domain: int, used: int, eligible: int, spare: int) -> Selector:
        nodes = self._table.nodes
        if tier.of_hypernodes:
            others = domain & ~used
            spares = chain(members(others & eligible), members(others & ~eligible))
            listed = sorted((*members(used), *islice(spares, spare)))
            return (Requirement(HOSTNAME, "In", tuple(nodes[n].host for n in listed)),)
        labels = nodes[domain.bit_length() - 1].labels
        return tuple(
            Requirement(key, "In", (labels[key],))
            if key in labels
            else Requirement(key, "DoesNotExist")
            for key in tier.labels
        )
