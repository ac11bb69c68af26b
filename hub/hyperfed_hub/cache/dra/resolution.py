"""Works out what a job's claims are in one cluster: their requests, and what they can cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import orjson

from hyperfed.admission import encode
from hyperfed.dra.cel.cost import MOST_COST
from hyperfed.dra.cel.selector import SelectorError, compile_selector
from hyperfed.dra.claims import LONGEST_CLAIMS, Choice, ClaimSpec, content_of, read_spec
from hyperfed.dra.inventory import INVENTORY, Inventory, Layout, read_inventory
from hyperfed.dra.mark import Resolved, mark_of
from hyperfed.kinds.podsets import DEVICE_CLAIMS, Ref
from hyperfed.quantity import UNIT, accelerators_among
from hyperfed.shortening import shortened
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.dra.allocator import Option, option_on
from hyperfed_hub.cache.dra.selection import select
from hyperfed_hub.model.text import listed
from hyperfed_hub.policy.catalog import Catalog

NO_DRA = "reports no DRA devices"

_MOST_REQUESTS = 64
_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
_CHANNEL = encode({"requests": [{"name": "channel", "deviceClassName": _CHANNEL_CLASS}]})
"""What NVIDIA's driver will write into the template that a ComputeDomain names."""


class Resolution(NamedTuple):
    mark: str = ""
    """It lacks the claims that neither the hub nor the cluster is known to have."""
    obstacle: str = ""
    """Why the cluster can't serve the claims, worded to follow its name."""
    unread: tuple[Ref, ...] = ()
    """Those that the mark lacks."""


def resolve(refs: tuple[Ref, ...], cluster: ClusterInfo, catalog: Catalog) -> Resolution:
    contents = []
    for ref in refs:
        if obj := catalog.dependencies.get(ref):
            contents.append(content_of(obj))
        else:
            contents.append(_CHANNEL if ref in catalog.channels else cluster.contents.get(ref, ""))
    inventory = read_inventory(cluster.contents.get(INVENTORY, ""))
    unread = tuple(ref for ref, content in zip(refs, contents, strict=True) if not content)
    return _resolve(refs, tuple(contents), inventory)._replace(unread=unread)


@lru_cache(maxsize=4096)
def _resolve(
    refs: tuple[Ref, ...], contents: tuple[str, ...], inventory: Inventory | None
) -> Resolution:
    known = {ref: content for ref, content in zip(refs, contents, strict=True) if content}
    # Where no channel is published yet, waiting for one would keep the ComputeDomain away too.
    channels = inventory and any(_CHANNEL_CLASS in group.classes for group in inventory.groups)
    free = {ref: Resolved() for ref, text in known.items() if text == _CHANNEL and not channels}
    if sum(map(len, contents)) > LONGEST_CLAIMS:
        return Resolution(obstacle=f"has over {LONGEST_CLAIMS:,} characters in the job's claims")
    specs = {ref: read_spec(content) for ref, content in known.items() if ref not in free}
    if not specs:
        return Resolution(mark_of(free))
    if inventory is None:
        return Resolution(obstacle=NO_DRA)
    if obstacle := _obstacle(list(specs.values()), inventory):
        return Resolution(obstacle=obstacle)
    return Resolution(mark_of(free | {r: _resolved(known[r], inventory) for r in specs}))


def _obstacle(specs: Sequence[ClaimSpec], inventory: Inventory) -> str:
    if sum(len(spec.requests) for spec in specs) > _MOST_REQUESTS:
        return f"has over {_MOST_REQUESTS} requests in the job's claims"
    choices = [choice for spec in specs for choice in spec.choices]
    # Even a missing class of an alternative keeps kube-scheduler from trying the others.
    if missing := sorted({choice.device_class for choice in choices} - inventory.classes):
        there = (
            f"only {listed(sorted(inventory.classes))}" if inventory.classes else "nor any other"
        )
        return shortened(f"has no DeviceClass {listed(missing)}, {there}", 500)
    if sum(map(_cost, {each for choice in choices for each in choice.selectors})) > MOST_COST:
        return f"has selectors in the job's claims that could cost more than {MOST_COST:,} units"
    return ""


def _cost(expression: str) -> int:
    try:
        return compile_selector(expression).cost
    except SelectorError:
        return 0


def _resolved(content: str, inventory: Inventory) -> Resolved:
    """A claim that no node could meet costs as an unread one does, should its job be adopted."""
    spec, charge = read_spec(content), Counter[str]()
    counts: dict[str, set[int]] = {}
    possible = not spec.requests
    for layout in inventory.layouts.values():
        options = [
            [option for c in choices if (option := option_on(spec, c, inventory, layout))]
            for choices in spec.requests
        ]
        if not all(options):
            continue
        on_node, possible = Counter[str](), True
        for choices, own in zip(spec.requests, options, strict=True):
            dearest = Counter[str]()
            for option in own:
                dearest |= (cost := _dearest(option, layout))
                if accelerators_among(cost):
                    counts.setdefault(choices[0].request, set()).add(option.devices)
            on_node += dearest
        charge |= on_node
    devices = {key: value for key, value in orjson.loads(content).items() if key != "allocatedOn"}
    unfitted = [*spec.unfitted, *(w for c in spec.choices for w in _unfitted(c, inventory))]
    return Resolved(
        encode(devices),
        tuple(sorted(charge.items())) if possible else ((DEVICE_CLAIMS, UNIT),),
        tuple((name, min(own) if len(own) == 1 else 0) for name, own in sorted(counts.items())),
        tuple(dict.fromkeys(unfitted)),
    )


def _dearest(option: Option, layout: Layout) -> Counter[str]:
    """The most that it can get of each resource. The hub doesn't choose the devices."""
    total, taken = Counter[str](), Counter[str]()
    groups = () if option.admin_access else option.groups
    for position in sorted(groups, key=lambda position: -layout.groups[position].charge[1]):
        resource, share = layout.groups[position].charge
        count = min(layout.counts[position], option.devices - taken[resource])
        taken[resource] += count
        total[resource] += count * share
    return +total


def _unfitted(choice: Choice, inventory: Inventory) -> Iterator[str]:
    for expression in choice.selectors:
        try:
            compile_selector(expression)
        except SelectorError as error:
            yield f"a selector of request {choice.name} that {error}"
    if choice.device_class in inventory.unevaluated_classes:
        yield f"a selector of the DeviceClass {choice.device_class}"
    groups = select(choice, inventory).usable
    if any(group.remote for group in groups):
        yield "whether devices on the network suffice for all pods"
    if any(group.overlapping for group in groups):
        yield "whether the partitions of a device that pods get overlap"
    if any(group.shareable for group in groups):
        yield "the capacity of devices that several claims share"
