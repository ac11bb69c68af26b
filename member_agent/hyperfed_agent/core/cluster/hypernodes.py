"""Reads Volcano's HyperNodes, and finds the one that each node belongs to in each tier."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.selectors import Selector
from hyperfed.topology.tiers import MOST_TIERS, Tier, hypernode_label

_PATTERN_BYTES = 64 << 20


class HyperNode(NamedTuple):
    name: str
    tier: int = 0
    tier_name: str = ""
    children: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    selectors: tuple[Selector, ...] = ()


def read_hypernode(obj: Json) -> HyperNode:
    """A HyperNode that makes no sense has no members."""
    name = obj["metadata"]["name"]
    try:
        spec = obj["spec"]
        nodes, inner = (
            [member.get("selector") or {} for member in spec["members"] if member["type"] == kind]
            for kind in ("Node", "HyperNode")
        )
        matches = (selectors.from_object(each.get("labelMatch") or {}) for each in nodes)
        return HyperNode(
            name,
            min(max(int(spec["tier"]), 0), 2**31),
            str(spec.get("tierName") or ""),
            # Volcano finds a HyperNode's children only by their exact names.
            _values(inner, "exactMatch", "name"),
            _values(nodes, "exactMatch", "name"),
            _values(nodes, "regexMatch", "pattern"),
            tuple(filter(None, matches)),
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return HyperNode(name)


def _values(members: Iterable[Json], way: str, field: str) -> tuple[str, ...]:
    return tuple(str(member[way][field]) for member in members if member.get(way))


class HyperNodeTree:
    """A node that several HyperNodes of one tier select belongs to the first by name."""

    def __init__(self, hypernodes: Iterable[HyperNode]) -> None:
        self._all = {each.name: each for each in sorted(hypernodes) if any(each[3:])}
        self._parents: dict[str, str] = {}
        self.broken = self._link()
        """Why they form no tree, if they don't."""
        names = defaultdict[int, set[str]](set)
        for each in self._all.values():
            names[each.tier].update(filter(None, [each.tier_name]))
        numbers = sorted(names)[:MOST_TIERS]
        self._labels = {number: hypernode_label(number) for number in numbers}
        self.tiers = tuple(
            Tier(tuple(self._labels.values())[position:], number, tuple(sorted(names[number])))
            for position, number in enumerate(numbers)
        )
        self._by_node = defaultdict[str, list[str]](list)
        self._by_selector: list[tuple[Selector, str]] = []
        for each in self._all.values():
            for node in each.nodes:
                self._by_node[node].append(each.name)
            self._by_selector += ((selector, each.name) for selector in each.selectors)
        self._by_pattern = _matcher([(p, h.name) for h in self._all.values() for p in h.patterns])

    def _link(self) -> str:
        fault = ""
        for parent in self._all.values():
            for child in parent.children:
                if (first := self._parents.setdefault(child, parent.name)) != parent.name:
                    fault = fault or f"{child} is a member of both {first} and {parent.name}"
        for name in self._all:
            if self._parents.get(self._ancestry(name)[-1]) == name:
                fault = fault or f"{name} is a member of itself, directly or through others"
        return fault

    def _ancestry(self, name: str) -> list[str]:
        """The HyperNode and those above it. It ends before it would repeat one."""
        chain = {name: None}
        while (name := self._parents.get(name, "")) and name not in chain:
            chain[name] = None
        return list(chain)

    def labels_of(self, node: str, labels: Mapping[str, str]) -> dict[str, str]:
        """The made-up labels that tell the hub of the node's HyperNodes."""
        owners = [*self._by_node.get(node, ()), *self._by_pattern(node)]
        owners += (name for each, name in self._by_selector if selectors.matches(each, labels))
        found: dict[str, str] = {}
        for owner in sorted(owners, key=lambda name: (self._all[name].tier, name)):
            for name in self._ancestry(owner):
                if label := self._labels.get(self._all[name].tier):
                    found.setdefault(label, name)
        return found


def _matcher(patterns: list[tuple[str, str]]) -> Callable[[str], list[str]]:
    """RE2 has Go's syntax, and takes linear time. As in Volcano, a bad pattern matches nothing."""
    if not patterns:
        return lambda _: []
    import re2

    options = re2.Options()
    options.max_mem, options.log_errors = _PATTERN_BYTES, False
    compiled, owners = re2.Set.SearchSet(options), []
    for pattern, owner in patterns:
        try:
            compiled.Add(pattern)
        except re2.error:
            continue
        owners.append(owner)
    try:
        compiled.Compile()
    except re2.error:
        return lambda _: []
    return lambda node: [owners[position] for position in compiled.Match(node) or ()]
