"""Reduces ResourceSlices, DeviceClasses and allocated claims to what decides an allocation."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.pods import REQUIRED, NodeRules, Taint
from hyperfed.quantity import parse_quantity

Pool = tuple[str, str]
"""A driver, and the name that it gives the pool."""
DeviceId = tuple[Pool, str]
Counters = Mapping[tuple[str, str], int]
"""Amounts by the names of a counter set and of its counter."""

_ANYWHERE = NodeRules()


class Device(NamedTuple):
    id: DeviceId
    fields: Json
    """What a selector sees: `driver`, `shareable`, and `attributes` and `capacity` by full name."""
    taints: tuple[Taint, ...]
    node: str
    """Empty if it is attached through the network. `reach` then says which nodes can use it."""
    reach: NodeRules
    consumes: Counters


class Slice(NamedTuple):
    name: str
    pool: Pool
    generation: int
    slices_in_pool: int
    devices: tuple[Device, ...]
    counters: Counters


class DeviceClass(NamedTuple):
    name: str
    selectors: tuple[str, ...]
    extended_resource: str
    created: str


def read_slice(obj: Json) -> Slice:
    spec = obj["spec"]
    pool, about = (sys.intern(spec["driver"]), spec["pool"]["name"]), spec["pool"]
    return Slice(
        obj["metadata"]["name"],
        pool,
        about.get("generation", 0),
        about.get("resourceSliceCount", 1),
        tuple(_device(pool, spec, device) for device in spec.get("devices") or ()),
        _counters(spec.get("sharedCounters"), "name"),
    )


def _device(pool: Pool, spec: Json, device: Json) -> Device:
    own, driver = device.get("basic") or device, pool[0]  # v1beta1 has `basic`.

    def qualified(name: str) -> str:
        return sys.intern(name if "/" in name else f"{driver}/{name}")

    capacity = {}
    for name, entry in (own.get("capacity") or {}).items():
        with suppress(ValueError):
            parse_quantity(entry["value"])
            capacity[qualified(name)] = sys.intern(str(entry["value"]))
    attributes = {
        qualified(name): value
        for name, entry in (own.get("attributes") or {}).items()
        if (value := _attribute(entry)) is not None
    }
    shareable = bool(own.get("allowMultipleAllocations"))
    where = own if spec.get("perDeviceNodeSelection") else spec
    terms = (where.get("nodeSelector") or {}).get("nodeSelectorTerms")
    return Device(
        (pool, device["name"]),
        {"driver": driver, "attributes": attributes, "capacity": capacity, "shareable": shareable},
        read_taints(own.get("taints")),
        where.get("nodeName") or "",
        node_rules(terms),
        _counters(own.get("consumesCounters"), "counterSet"),
    )


def read_taints(taints: list[Json] | None) -> tuple[Taint, ...]:
    """Leave out those that only inform."""
    return tuple(
        Taint(taint["key"], taint.get("value", ""), taint["effect"])
        for taint in taints or ()
        if taint["effect"] in ("NoSchedule", "NoExecute")
    )


def read_expressions(owner: Json) -> tuple[str, ...]:
    return tuple(
        each["cel"]["expression"] for each in owner.get("selectors") or () if "cel" in each
    )


def node_rules(terms: list[Json] | None) -> NodeRules:
    """Read the terms of a node selector. Without any, every node passes."""
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return NodeRules.of({"affinity": affinity}) if terms else _ANYWHERE


def _attribute(entry: Json) -> object:
    if "version" in entry:
        return {"version": entry["version"]}
    if "string" in entry:
        return sys.intern(entry["string"])
    return entry.get("int", entry.get("bool"))


def _counters(sets: list[Json] | None, name_field: str) -> Counters:
    amounts = {}
    for each in sets or ():
        for name, entry in (each.get("counters") or {}).items():
            with suppress(ValueError):
                amounts[each[name_field], name] = parse_quantity(entry["value"])
    return amounts


def read_class(obj: Json) -> DeviceClass:
    spec, metadata = obj.get("spec") or {}, obj["metadata"]
    return DeviceClass(
        metadata["name"],
        read_expressions(spec),
        spec.get("extendedResourceName") or "",
        metadata.get("creationTimestamp") or "",
    )


def allocated_devices(claim: Json) -> tuple[DeviceId, ...]:
    """Return the devices that a claim occupies. With `adminAccess` it occupies none."""
    allocation = (claim.get("status") or {}).get("allocation") or {}
    results = (allocation.get("devices") or {}).get("results") or ()
    return tuple(
        ((result["driver"], result["pool"]), result["device"])
        for result in results
        if not result.get("adminAccess")
    )
