"""Says why a pod's DRA claims don't fit a cluster's nodes, and what devices those have."""

import re
from collections.abc import Collection, Iterable, Mapping

from hyperfed.dra.cel.selector import compile_selector
from hyperfed.dra.claims import ALL, Choice, read_spec
from hyperfed.dra.identity import MOST_SELECTORS
from hyperfed.dra.inventory import Group
from hyperfed.kinds.podsets import PodSet
from hyperfed.shortening import shortened
from hyperfed_hub.cache.dra.node_devices import DeviceAsk, NodeDevices
from hyperfed_hub.cache.dra.selection import Miss, select
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import ALL as EVERY_NODE
from hyperfed_hub.model.text import counted, listed

_MISSING = re.compile(r'Key not found in map : "?([^"]*)')
_MANY = 1 << 30

_Node = tuple[Mapping[Group, int], Mapping[Group, int]]
"""The devices that a node has, and those that are free."""


def device_shortage(capacity: FreeCapacity, pod_set: PodSet, eligible: int) -> str:
    """Empty if DRA has no part in why the pods don't fit on the `eligible` nodes."""
    table, shape = capacity.table, pod_set.shape
    for resource, _ in shape.requests:
        plain = resource in table.column or resource in table.devices.extended
        if table.totals[resource] and not plain:
            return f"offers its {resource} only to pods with resourceClaims"
    ask = capacity.ask(shape).devices
    if ask and (fault := claim_fault(capacity, ask, eligible)):
        return fault
    held = [claim.name for claim in ask.shared] if ask else []
    for claim in filter(None, (claim.shared for claim in shape.claims)):
        if not (eligible := eligible & capacity.reaching(claim)):
            return (
                f"its ResourceClaim {claim.name} has its devices on nodes that the pods can't use"
            )
        held += [claim.name] if capacity.reaching(claim) != EVERY_NODE else []
    if ask and ask.claims and (found := _claim_shortage(capacity, pod_set, ask, eligible)):
        return found
    if not held:
        return ""
    pods = f"{capacity.slots(shape)} of the {counted(pod_set.pods, 'pod')} of task {pod_set.name}"
    return f"has room for {pods}, which share the ResourceClaim {listed(held)} and so its node"


def claim_fault(capacity: FreeCapacity, ask: DeviceAsk, eligible: int) -> str:
    """Words the first error that could make kube-scheduler give up on the pod."""
    if not ask.erring:
        return ""
    devices = capacity.table.devices
    buckets = (free for free, bucket in capacity.buckets.items() if bucket & eligible)
    layouts = dict.fromkeys(devices.on(free)[0] for free in buckets)
    present = {group for layout in layouts for group in layout.groups}
    for choice in (choice for claim in ask.claims for choice in read_spec(claim.devices).choices):
        for group, miss in select(choice, devices.inventory).misses.items():
            if miss.error and group in present:
                return _failure(choice, group, miss)
    fault = next(filter(None, map(ask.fault_on, layouts)), "")
    return fault and f"{fault}; kube-scheduler would give up on the pod"


def _claim_shortage(capacity: FreeCapacity, pod_set: PodSet, ask: DeviceAsk, eligible: int) -> str:
    buckets = {free: bucket & eligible for free, bucket in capacity.buckets.items()}
    buckets = {free: bucket for free, bucket in buckets.items() if bucket}
    found = _unmet(ask, capacity.table.devices, buckets)
    each = [(ask.per_node(free, _MANY), bucket.bit_count()) for free, bucket in buckets.items()]
    fits = max((n for n, _ in each), default=0) if ask.shared else sum(n * m for n, m in each)
    if found or fits >= pod_set.pods:
        return found
    if fits:
        room = (
            f"has devices for {fits} of the {counted(pod_set.pods, 'pod')} of task {pod_set.name}"
        )
        return f"{room}, each of which claims {_asked(ask)}"
    constraints = [
        c.attribute for claim in ask.claims for c in read_spec(claim.devices).constraints
    ]
    agreeing = f" that agree in {listed(dict.fromkeys(constraints))}" if constraints else ""
    return f"needs {_asked(ask)}{agreeing} on one node; none has all that free"


def _asked(ask: DeviceAsk) -> str:
    requests = (each for claim in ask.claims for each in read_spec(claim.devices).requests)
    return shortened(" and ".join(" or ".join(map(_amount, each)) for each in requests), 400)


def _amount(choice: Choice) -> str:
    number = "all devices" if choice.devices == ALL else counted(choice.devices, "device")
    return f"{number} of class {choice.device_class}"


def _unmet(ask: DeviceAsk, devices: NodeDevices, buckets: Iterable[tuple[int, ...]]) -> str:
    """Words the first request that no node can meet."""
    nodes = [
        (dict(zip(on.groups, on.counts, strict=True)), dict(zip(on.groups, free, strict=True)))
        for on, _, free in dict.fromkeys(map(devices.on, buckets))
    ]
    present = {group for has, _ in nodes for group in has}
    requests = [each for claim in ask.claims for each in read_spec(claim.devices).requests]
    for request in requests:
        if all(lacks := [_lack(choice, devices, nodes, present) for choice in request]):
            return shortened("; ".join(dict.fromkeys(lacks)), 1000)
    return ""


def _failure(choice: Choice, group: Group, miss: Miss) -> str:
    whose = f"the selector {_quoted(miss.expression)} of request {choice.name}"
    whose = whose if miss.expression else f"a selector of the DeviceClass {choice.device_class}"
    driver, cause = group.fields["driver"], miss.error
    if missing := _MISSING.search(cause):
        cause = _absence(missing[1], group)
    return f"{whose} fails on a device of {driver}: {cause}"


def _absence(wanted: str, group: Group) -> str:
    """Words a name that a selector didn't find, perhaps because it looked in the wrong place."""
    names = [(field, name) for field in ("attributes", "capacity") for name in group.fields[field]]
    for field, name in names:
        domain, _, last = name.rpartition("/")
        if last == wanted:
            domain = domain or group.fields["driver"]
            return f"it has {last} only as device.{field}['{domain}'].{last}"
    others = ", ".join(sorted(_short(name, group) for _, name in names))
    return f"it has no {wanted}, only {others or 'its driver'}"


def _lack(choice: Choice, devices: NodeDevices, nodes: Iterable[_Node], present: set[Group]) -> str:
    selected, usable, misses = select(choice, devices.inventory)
    if present.isdisjoint(selected):
        return _unselected(choice, {g: miss for g, miss in misses.items() if g in present})
    taints = {str(taint) for group in (selected - usable) & present for taint in group.taints}
    tainted = f", and it doesn't tolerate the device taint {listed(sorted(taints))}" * bool(taints)
    counts = [
        (
            sum(n for group, n in has.items() if group in selected),
            sum(n for g, n in (has if choice.admin_access else free).items() if g in usable),
        )
        for has, free in nodes
    ]
    if any(0 < (choice.devices or total) <= free for total, free in counts):
        return ""
    matching = " that pass its selectors" if choice.selectors else ""
    needs = f"needs {_amount(choice)}{matching} on one node"
    if choice.devices == ALL:
        return f"{needs}; no node has all of its own free{tainted}"
    return f"{needs}; the most free is {max(free for _, free in counts)}{tainted}"


def _unselected(choice: Choice, misses: Mapping[Group, Miss]) -> str:
    if not misses:
        return f"no usable node has a device of class {choice.device_class}"
    # The groups that got furthest say the most about what to change.
    last = max(misses.values(), key=lambda miss: choice.selectors.index(miss.expression))
    groups = [group for group, miss in misses.items() if miss.expression == last.expression]
    selector, quoted = compile_selector(last.expression), _quoted(last.expression)
    hidden = {_short(n, g) for g in groups for n in g.hidden if selector.reads(n)}
    if last.awaited:
        return (
            f"only its agent knows {listed(sorted(hidden))}, and it hasn't evaluated {quoted}; "
            f"it does so for up to {MOST_SELECTORS} such selectors, once they are applied"
        )
    values: dict[str, set[str]] = {}
    for group in groups:
        for name, value in (group.fields["attributes"] | group.fields["capacity"]).items():
            if name.rpartition("/")[2] in selector.words and name not in group.hidden:
                shown = value["version"] if isinstance(value, dict) else value
                values.setdefault(_short(name, group), set()).add(str(shown))
    facts = [f"{name} is {_one_of(found)}" for name, found in sorted(values.items())]
    facts += [f"{name} differs for each device" for name in sorted(hidden)]
    there = f": {'; '.join(facts[:6])}" if facts else ""
    return f"no device of class {choice.device_class} passes the selector {quoted}{there}"


def _one_of(values: Collection[str]) -> str:
    return " or ".join(sorted(values)[:6]) + (" or others" if len(values) > 6 else "")


def _short(name: str, group: Group) -> str:
    return name.removeprefix(f"{group.fields['driver']}/")


def _quoted(expression: str) -> str:
    return f"`{shortened(' '.join(expression.split()), 200)}`"
