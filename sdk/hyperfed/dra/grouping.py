"""Sorts one node's devices into the groups that the inventory describes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from hyperfed.admission import encode
from hyperfed.dra.accelerators import resource_of, share_of
from hyperfed.dra.cel.selector import Outcome, Selector, SelectorError, compile_selector
from hyperfed.dra.identity import affordable, is_identity
from hyperfed.dra.inventory import digest
from hyperfed.dra.objects import Device, DeviceClass
from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT

_is_identity = lru_cache(maxsize=1024)(is_identity)


class Grouping:
    """The rules for one cluster, which last until its classes or the selectors to run change."""

    def __init__(
        self,
        classes: Iterable[DeviceClass],
        expressions: Iterable[str],
        varied: Collection[str],
        most_selectors: int,
    ) -> None:
        """`varied` are the attributes to leave out besides those of identity."""
        self._varied = varied
        self.classes: dict[str, list[Selector]] = {}
        self.unevaluated: set[str] = set()
        extended = {}
        # Of the classes that name one extended resource, the newest wins, and then the first.
        for each in sorted(sorted(classes, reverse=True), key=lambda each: each.created):
            extended[each.extended_resource] = each.name
            self.classes[each.name] = []
            for expression in each.selectors:
                try:
                    self.classes[each.name].append(compile_selector(expression))
                except SelectorError:
                    self.unevaluated.add(each.name)
        self._extended = {name: extended[name] for name in sorted(extended) if name}
        chosen = affordable(expressions, self._hid)[:most_selectors]
        self.selectors = {digest(text): compile_selector(text) for text in chosen}

    def _hid(self, selector: Selector) -> bool:
        named = any(map(is_identity, selector.words))
        return named or selector.computes_names or any(map(selector.reads, self._varied))

    def describe(self, devices: Sequence[Device], plugins: Collection[str]) -> list[str]:
        """Return each device's group as JSON. `plugins` are the resources that the node lists."""
        hidden = [
            [
                (name, type(value), str(value))
                for name, value in device.fields["attributes"].items()
                if name in self._varied or _is_identity(name)
            ]
            for device in devices
        ]
        repeated = [key for key, n in Counter(k for keys in hidden for k in keys).items() if n > 1]
        numbers, counts = {}, Counter[str]()
        for key in repeated:
            counts[key[0]] += 1
            numbers[key] = counts[key[0]]
        return [
            encode(self._group(device, {key[0]: numbers.get(key, 0) for key in keys}, plugins))
            for device, keys in zip(devices, hidden, strict=True)
        ]

    def _group(self, device: Device, hidden: dict[str, int], plugins: Collection[str]) -> Json:
        fields, driver = device.fields, device.fields["driver"]
        by_class = {name: _all_of(selectors, fields) for name, selectors in self.classes.items()}
        supplied = [name for name, owner in self._extended.items() if by_class[owner] is True]
        resource = resource_of(driver) or next(iter(supplied), "")
        share = share_of(driver, fields["attributes"]) if resource else 0
        twice = resource in plugins if share == UNIT else bool(device.consumes)
        return fields | {
            "attributes": fields["attributes"] | dict.fromkeys(hidden, ""),
            "hidden": hidden,
            "outcomes": {
                key: outcome
                for key, selector in self.selectors.items()
                if any(map(selector.reads, hidden)) and (outcome := selector.evaluate(fields))
            },
            "classes": sorted(name for name, outcome in by_class.items() if outcome is True),
            "classErrors": {name: why for name, why in by_class.items() if isinstance(why, str)},
            # Where a device plugin supplies the resource, the scheduler goes by that alone.
            "extended": [name for name in supplied if name not in plugins],
            "taints": list(map(list, device.taints)),
            "charge": [resource, share],
            "counted": bool(device.node) and not twice,
            "remote": not device.node,
            "overlapping": bool(device.consumes),
        }


def _all_of(selectors: Iterable[Selector], fields: Json) -> Outcome:
    outcomes = (selector.evaluate(fields) for selector in selectors)
    return next((outcome for outcome in outcomes if outcome is not True), True)
