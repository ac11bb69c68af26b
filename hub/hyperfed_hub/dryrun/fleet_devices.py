"""Adds a fleet file's DRA devices to a cluster's report, by the same reader as an agent's."""

from collections.abc import Iterable
from dataclasses import replace

from hyperfed.dra.claims import CLAIM
from hyperfed.dra.inventory import INVENTORY, PREFIX
from hyperfed.dra.objects import allocated_devices, read_class, read_slice
from hyperfed.dra.tracker import DeviceTracker
from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.interning import shared
from hyperfed_hub.model.reports import Amounts, Report


def add_devices(report: Report, objects: Iterable[Json], selectors: Iterable[str] = ()) -> None:
    """`objects` are classes, slices and allocated claims. `selectors` may read identities."""
    tracker = DeviceTracker()
    nodes = {name: node for name, node in report.nodes.items() if node}
    for name, node in nodes.items():
        tracker.set_node(name, node.labels, node.allocatable)
    for obj in objects:
        if obj["kind"] == "DeviceClass":
            tracker.class_changed(None, read_class(obj))
        elif obj["kind"] == "ResourceSlice":
            tracker.slice_changed(None, read_slice(obj))
        elif obj["kind"] == CLAIM:
            tracker.allocation_changed((), allocated_devices(obj))
    tracker.set_selectors(selectors)
    tracker.refresh()
    for name, node in nodes.items():
        amounts = shared({**node.allocatable, **tracker.allocatable(name)})
        report.nodes[name] = replace(node, allocatable=amounts, gpu_product=tracker.product(name))
        report.usage[name] = shared({**report.usage.get(name, {}), **tracker.used(name)})
    report.fixtures[INVENTORY], report.contents[INVENTORY] = "", tracker.inventory


def as_device_plugin(member: ClusterInfo) -> Report:
    """Return a report in which a device plugin supplies the whole GPUs that DRA does."""
    table, report = member.table, Report()

    def converted(amounts: Amounts, position: int) -> Amounts:
        layout = table.devices.on(table.free(position, {}))[0]
        devices = (amounts.get(group.resource, 0) // UNIT for group in layout.groups)
        total = layout.accelerators(devices, least_share=UNIT)
        total.update({name: n for name, n in amounts.items() if not name.startswith(PREFIX)})
        return shared(total)

    for name, node in member.nodes.items() if table.devices.layouts else ():
        position, used = table.position[name], member.usage.get(name, {})
        report.nodes[name] = replace(node, allocatable=converted(node.allocatable, position))
        report.usage[name] = converted(used, position)
    return report
