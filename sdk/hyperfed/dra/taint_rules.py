"""Reads DeviceTaintRules, by which an admin taints devices without their driver."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hyperfed.dra.cel.selector import SelectorError, compile_selector
from hyperfed.dra.objects import Device, DeviceClass, read_expressions, read_taints
from hyperfed.jsontypes import Json
from hyperfed.pods import Taint


class TaintRule(NamedTuple):
    name: str
    taint: Taint
    device: tuple[str | None, ...]
    """The driver, the pool and the name of the devices that it selects. None matches any."""
    device_class: str
    selectors: tuple[str, ...]
    """Rules have these, and the class, only before Kubernetes 1.35."""

    def selects(self, device: Device, classes: Mapping[str, DeviceClass]) -> bool:
        pool, name = device.id
        if any(
            given not in (None, own) for given, own in zip(self.device, (*pool, name), strict=True)
        ):
            return False
        if self.device_class and self.device_class not in classes:
            return False
        of_class = classes[self.device_class].selectors if self.device_class else ()
        try:
            selectors = map(compile_selector, (*of_class, *self.selectors))
            return all(selector.evaluate(device.fields) is True for selector in selectors)
        except SelectorError:
            return False


def read_taint_rule(obj: Json) -> TaintRule | None:
    """Return None for a rule that keeps no claim from any device."""
    selector, taints = obj["spec"].get("deviceSelector"), read_taints([obj["spec"]["taint"]])
    if selector is None or not taints:
        return None
    return TaintRule(
        obj["metadata"]["name"],
        taints[0],
        tuple(map(selector.get, ("driver", "pool", "device"))),
        selector.get("deviceClassName") or "",
        read_expressions(selector),
    )


def tainted(
    device: Device, rules: Iterable[TaintRule], classes: Mapping[str, DeviceClass]
) -> Device:
    added = {rule.taint for rule in rules if rule.selects(device, classes)}
    return device._replace(taints=(*device.taints, *sorted(added))) if added else device
