"""Follows a cluster's DRA objects, and says what devices each node has and how many are in use.

The agent feeds it from its watches, and an offline plan from a fleet file.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import orjson

from hyperfed.admission import encode
from hyperfed.dra.accelerators import product_of
from hyperfed.dra.grouping import Grouping
from hyperfed.dra.identity import MOST_SELECTORS
from hyperfed.dra.inventory import LAYOUT, MOST_GROUPS, MOST_IN_GROUP, MOST_LAYOUTS, PREFIX, digest
from hyperfed.dra.objects import Device, DeviceClass, DeviceId, Pool, Slice
from hyperfed.dra.taint_rules import TaintRule, tainted
from hyperfed.quantity import UNIT

_Layout = tuple[tuple[str, int, int], ...]


class _Node(NamedTuple):
    labels: Mapping[str, str]
    plugins: frozenset[str]


class _Grouped(NamedTuple):
    devices: list[Device]
    groups: list[str]
    layout: _Layout


_NO_DEVICES = _Grouped([], [], ())


class DeviceTracker:
    """Tell it of changes, then call `refresh`, and only then read from it."""

    def __init__(self) -> None:
        self.inventory = ""
        self._nodes: dict[str, _Node] = {}
        self._classes: dict[str, DeviceClass] = {}
        self._taint_rules: dict[str, TaintRule] = {}
        self._pools: defaultdict[Pool, dict[str, Slice]] = defaultdict(dict)
        self._pools_on: defaultdict[str, Counter[Pool]] = defaultdict(Counter)
        """By node. Pools with devices on the network are under the empty name."""
        self._holders = Counter[DeviceId]()
        self._expressions: frozenset[str] = frozenset()
        self._varied: set[str] = set()
        self._most_selectors = MOST_SELECTORS
        self._grouping: Grouping | None = None
        self._groups: dict[str, str] = {}
        self._grouped: dict[str, _Grouped] = {}
        self._homes: dict[DeviceId, tuple[str, str]] = {}
        """The node and the group of each device that is one node's and one claim's."""
        self._stale: set[str] = set()
        self._usage_changed: set[str] = set()

    def set_node(
        self, name: str, labels: Mapping[str, str], allocatable: Mapping[str, int]
    ) -> None:
        node = _Node(labels, frozenset(r for r, amount in allocatable.items() if amount))
        if self._nodes.get(name) != node:
            self._nodes[name] = node
            self._stale.add(name)

    def remove_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        (self._stale.add if name in self._grouped else self._stale.discard)(name)

    def class_changed(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        if new:
            self._classes[new.name] = new
        elif old:
            del self._classes[old.name]
        self._grouping = None

    def taint_rule_changed(self, old: TaintRule | None, new: TaintRule | None) -> None:
        if new:
            self._taint_rules[new.name] = new
        elif old:
            del self._taint_rules[old.name]
        self._stale.update(self._grouped)

    def slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        for each, sign in ((old, -1), (new, 1)):
            if each is None:
                continue
            self._stale |= self._reached_by(each.pool)
            if sign > 0:
                self._pools[each.pool][each.name] = each
            elif self._pools[each.pool].pop(each.name) and not self._pools[each.pool]:
                del self._pools[each.pool]
            for node in {device.node for device in each.devices}:
                self._pools_on[node][each.pool] += sign
                self._pools_on[node] = +self._pools_on[node]
                if not self._pools_on[node]:
                    del self._pools_on[node]
            self._stale |= self._reached_by(each.pool)

    def allocation_changed(self, old: Iterable[DeviceId], new: Iterable[DeviceId]) -> None:
        for devices, sign in ((old, -1), (new, 1)):
            for device in devices:
                self._holders[device] += sign
                if not self._holders[device]:
                    del self._holders[device]
                home = self._homes.get(device)
                self._usage_changed |= {home[0]} if home else self._reached_by(device[0])

    def set_selectors(self, expressions: Iterable[str]) -> None:
        """Take the selectors of all known claims. Those that read unreported attributes are run."""
        if (given := frozenset(expressions)) != self._expressions:
            if self._expressions - given:
                self._most_selectors = MOST_SELECTORS
            self._expressions = given
            if self._grouping and self._grouping.selectors.keys() != self._rules().selectors.keys():
                self._grouping = None

    def _rules(self) -> Grouping:
        classes = self._classes.values()
        return Grouping(classes, self._expressions, self._varied, self._most_selectors)

    def _reached_by(self, pool: Pool) -> set[str]:
        nodes = {d.node for each in self._pools.get(pool, {}).values() for d in each.devices}
        return set(self._nodes) if "" in nodes else nodes

    def refresh(self) -> tuple[set[str], set[str]]:
        """Return the nodes whose devices may have changed, and those whose usage may have."""
        changed = set[str]()
        while self._stale or not self._grouping:
            if not self._grouping:
                self._grouping = self._rules()
                self._stale.update(self._nodes)
            stale, self._stale = self._stale, set()
            for name in stale:
                self._regroup(name, self._grouping)
            changed |= stale
            self._take_stock(self._grouping)
        used, self._usage_changed = self._usage_changed | changed, set()
        return changed & self._nodes.keys(), used & self._nodes.keys()

    def _current(self, pool: Pool) -> list[Slice]:
        """The slices of a pool's highest generation, or none while that is incomplete."""
        slices = sorted(self._pools.get(pool, {}).values(), key=lambda each: each.name)
        highest = max((each.generation for each in slices), default=0)
        slices = [each for each in slices if each.generation == highest]
        ids = [device.id for each in slices for device in each.devices]
        complete = all(each.slices_in_pool == len(slices) for each in slices)
        return slices if complete and len(set(ids)) == len(ids) else []

    def _devices_of(self, name: str, node: _Node) -> Iterator[tuple[str, Device]]:
        """Yields each with the name of its slice."""
        pools = sorted({*self._pools_on.get(name, ()), *self._pools_on.get("", ())})
        for each in (each for pool in pools for each in self._current(pool)):
            for device in each.devices:
                if device.node == name if device.node else device.reach.selects(name, node.labels):
                    yield each.name, device

    def _regroup(self, name: str, grouping: Grouping) -> None:
        for device in self._grouped.pop(name, _NO_DEVICES).devices:
            if self._homes.get(device.id, ("",))[0] == name:
                del self._homes[device.id]
        node = self._nodes.get(name)
        if not (node and (listed := list(self._devices_of(name, node)))):
            return
        devices = [device for _, device in listed]
        if rules := self._taint_rules.values():
            devices = [tainted(device, rules, self._classes) for device in devices]
        texts = grouping.describe(devices, node.plugins)
        names = {text: PREFIX + digest(text) for text in set(texts)}
        self._groups |= {group: text for text, group in names.items()}
        groups = [names[text] for text in texts]
        layout = _layout_of(groups, [slice_name for slice_name, _ in listed])
        self._grouped[name] = _Grouped(devices, groups, layout)
        for device, group in zip(devices, groups, strict=True):
            if device.node and not device.fields["shareable"]:
                self._homes[device.id] = name, group

    def _take_stock(self, grouping: Grouping) -> None:
        layouts = Counter(grouped.layout for grouped in self._grouped.values())
        self._groups = {name: self._groups[name] for layout in layouts for name, *_ in layout}
        if len(self._groups) > MOST_GROUPS // 2 and (attribute := self._most_varied()):
            self._varied.add(attribute)
            self._grouping = None
            return
        if grouping.selectors and (len(self._groups) > MOST_GROUPS or len(layouts) > MOST_LAYOUTS):
            # Anyone may write selectors, and they must not cost everyone else their nodes.
            self._most_selectors, self._grouping = len(grouping.selectors) // 2, None
            return
        # Past the limits, the nodes with the rarest layouts appear to have no devices.
        listed, groups = {}, set[str]()
        for layout in sorted(layouts, key=lambda each: (-layouts[each], each))[:MOST_LAYOUTS]:
            if len(more := groups | {name for name, *_ in layout}) <= MOST_GROUPS:
                listed[str(_number(layout))], groups = layout, more
        self.inventory = encode(
            {
                "groups": {name: orjson.Fragment(self._groups[name]) for name in groups},
                "layouts": listed,
                "classes": sorted(grouping.classes),
                "unevaluated": sorted(grouping.unevaluated),
                "evaluated": sorted(grouping.selectors),
            }
        )

    def _most_varied(self) -> str:
        groups = map(orjson.loads, self._groups.values())
        values = {(name, str(value)) for g in groups for name, value in g["attributes"].items()}
        counts = Counter(name for name, _ in values)
        name = max(sorted(counts), key=counts.__getitem__, default="")
        return name if counts[name] > 8 else ""

    def allocatable(self, node: str) -> dict[str, int]:
        layout = self._grouped.get(node, _NO_DEVICES).layout
        amounts = {group: count * UNIT for group, count, _ in layout}
        return amounts | {LAYOUT: _number(layout)} if layout else amounts

    def product(self, node: str) -> str:
        """The most common product among the node's accelerators."""
        devices = self._grouped.get(node, _NO_DEVICES).devices
        names = (product_of(d.fields["driver"], d.fields["attributes"]) for d in devices if d.node)
        return next((name for name, _ in Counter(filter(None, names)).most_common(1)), "")

    def used(self, node: str) -> dict[str, int]:
        """Allocated devices, and partitions that those leave no counters for."""
        devices, groups, _ = self._grouped.get(node, _NO_DEVICES)
        pools = {device.id[0] for device in devices if device.consumes}
        left = {pool: self._counters_left(pool) for pool in pools}
        used = Counter[str]()
        for device, group in zip(devices, groups, strict=True):
            if device.id in self._holders:
                used[group] += 0 if device.fields["shareable"] else UNIT
            elif any(n > left[device.id[0]][key] for key, n in device.consumes.items()):
                used[group] += UNIT
        return dict(+used)

    def _counters_left(self, pool: Pool) -> Counter[tuple[str, str]]:
        left = Counter[tuple[str, str]]()
        for each in self._current(pool):
            left.update(each.counters)
            for device in each.devices:
                if device.id in self._holders:
                    left.subtract(device.consumes)
        return left

    def amounts(self, devices: Iterable[DeviceId]) -> dict[str, Counter[str]]:
        """What these devices are of each node's usage."""
        by_node = defaultdict[str, Counter[str]](Counter)
        for node, group in filter(None, map(self._homes.get, devices)):
            by_node[node][group] += UNIT
        return by_node


def _layout_of(groups: Sequence[str], slices: Sequence[str]) -> _Layout:
    """Each device has its group and its slice at the same position."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(slices), 1)}
    listed_in: dict[str, int] = {}
    for (group, name), _ in groupby(zip(groups, slices, strict=True)):
        listed_in[group] = 0 if group in listed_in else numbers[name]
    counts = Counter(groups).items()
    return tuple((group, min(n, MOST_IN_GROUP), listed_in[group]) for group, n in counts)


def _number(layout: _Layout) -> int:
    return int(digest(repr(layout)), 16) + 1
