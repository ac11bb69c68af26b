"""Turns a fleet file's devices into the objects of resource.k8s.io/v1 that a cluster would have."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from hyperfed.fleet import nvidia
from hyperfed.fleet.devices import Attribute, DeviceGroup
from hyperfed.fleet.file import FleetCluster, FleetNode
from hyperfed.jsontypes import Json
from hyperfed.sharing.mig import mig_fraction

TENANTS = "other-tenants"
"""The namespace of what a fleet file says is used."""

_API = "resource.k8s.io/v1"
_DEVICES_IN_SLICE = 128
_DEVICES_IN_CLAIM = 32


class _Device(NamedTuple):
    group: DeviceGroup
    entry: Json
    used: bool


def device_objects(cluster: FleetCluster) -> Iterator[Json]:
    """Yield the DeviceClasses, then each node's ResourceSlices and other tenants' ResourceClaims.

    The claims have a `status` with their allocation. Objects share parts, so change none.
    """
    classes = {d.device_class: d for group in cluster.nodes for d in group.devices}
    yield from map(_device_class, classes.values())
    for node in cluster.expand() if classes else ():
        devices = list(_devices(node))
        yield from _slices(node.name, devices)
        yield from _claims(node.name, [device for device in devices if device.used])


def _object(kind: str, name: str, spec: Json, **metadata: str) -> Json:
    return {"apiVersion": _API, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def _device_class(group: DeviceGroup) -> Json:
    expression = f"device.driver == '{group.driver_name}'"
    if group.type:
        expression += f" && device.attributes['{group.driver_name}'].type == '{group.type}'"
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    return _object("DeviceClass", group.device_class, spec)


def _typed(value: Attribute) -> Json:
    if isinstance(value, dict):
        return value
    return {{bool: "bool", int: "int", str: "string"}[type(value)]: value}


def _devices(node: FleetNode) -> Iterator[_Device]:
    numbers = Counter[str]()
    partitioned = _PartitionedGpus(numbers)
    for group in node.devices:
        attributes, amounts = group.published()
        common = {name: _typed(value) for name, value in attributes.items()}
        capacity = {name: {"value": amount} for name, amount in amounts.items()}
        driver = group.driver_name
        for index in range(group.count):
            own = {}
            if driver == nvidia.DRIVER and group.type == "mig":
                profile = str(attributes["profile"])
                parent, place = partitioned.cut(str(attributes["productName"]), profile)
                name = f"gpu-{parent}-mig-{''.join(filter(str.isalnum, profile))}-{place}"
                own["uuid"] = _uuid("MIG", node.name, name)
                own["parentUUID"] = _uuid("GPU", node.name, f"gpu-{parent}")
            elif driver == nvidia.DRIVER:
                name = f"gpu-{numbers[driver]}"
                own["uuid"] = _uuid("GPU", node.name, name)
                numbers[driver] += 1
            else:
                name = f"{group.type[:50] or 'device'}-{numbers[driver]}"
                numbers[driver] += 1
            entry = {"name": name, "attributes": own | common, "capacity": capacity}
            yield _Device(group, {k: v for k, v in entry.items() if v}, index < group.used)


class _PartitionedGpus:
    """Gives each MIG device the first GPU of its product that has compute slices left for it."""

    def __init__(self, numbers: Counter[str]) -> None:
        self._numbers = numbers
        self._cut = defaultdict[str, dict[int, list[Fraction]]](dict)

    def cut(self, product: str, profile: str) -> tuple[int, int]:
        """Return the GPU's number, and how many devices it had before."""
        gpus, size = self._cut[product], mig_fraction(profile) or Fraction(1)
        number = next((n for n, parts in gpus.items() if sum(parts) + size <= 1), None)
        if number is None:
            gpus[number := self._numbers[nvidia.DRIVER]] = []
            self._numbers[nvidia.DRIVER] += 1
        gpus[number].append(size)
        return number, len(gpus[number]) - 1


def _uuid(prefix: str, node: str, device: str) -> Json:
    return {"string": f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{device}.{node}')}"}


def _slices(node: str, devices: Sequence[_Device]) -> Iterator[Json]:
    for driver in dict.fromkeys(device.group.driver_name for device in devices):
        entries = [device.entry for device in devices if device.group.driver_name == driver]
        starts = range(0, len(entries), _DEVICES_IN_SLICE)
        pool = {"name": node, "generation": 1, "resourceSliceCount": len(starts)}
        for number, start in enumerate(starts):
            part = entries[start : start + _DEVICES_IN_SLICE]
            spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": part}
            yield _object("ResourceSlice", f"{node}-{driver}-{number}", spec)


def _claims(node: str, used: Sequence[_Device]) -> Iterator[Json]:
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    for number, start in enumerate(range(0, len(used), _DEVICES_IN_CLAIM)):
        requests, results = [], []
        for index, (group, entry, _) in enumerate(used[start : start + _DEVICES_IN_CLAIM]):
            name = f"device-{index}"
            requests.append({"name": name, "exactly": {"deviceClassName": group.device_class}})
            results.append(
                {
                    "request": name,
                    "driver": group.driver_name,
                    "pool": node,
                    "device": entry["name"],
                }
            )
        spec = {"devices": {"requests": requests}}
        allocation = {
            "devices": {"results": results},
            "nodeSelector": {"nodeSelectorTerms": [on_node]},
        }
        claim = _object("ResourceClaim", f"{node}-{number}", spec, namespace=TENANTS)
        yield claim | {"status": {"allocation": allocation}}
