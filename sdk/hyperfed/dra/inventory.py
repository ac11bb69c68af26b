"""Defines the inventory, the one small table in which an agent describes its cluster's devices.

A *group* is the devices that no claim can tell apart. A *layout* is how many of each group a node
has. Each group is a resource in nodes' allocatable amounts and usage, so free devices are tracked
like any other resource. One more resource holds the number of the node's layout.
"""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.pods import Taint

PREFIX = "device:"
"""Kubernetes allows no colon in a resource's name."""
LAYOUT = f"{PREFIX}layout"
INVENTORY = Ref("ResourceSlice", "", "")
"""The fixture whose content is the inventory."""

MOST_GROUPS = 256
MOST_LAYOUTS = 1024
MOST_IN_GROUP = 1024
_LONGEST = 2 << 20

UNIQUE = "unique"
"""Stands for the value of an attribute that no other device of the node has."""


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=7).hexdigest()


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    resource: str
    fields: Json
    """As in `Device`. Attributes in `hidden` have an empty value here."""
    hidden: Mapping[str, int]
    """For each attribute that isn't reported, a number for its value on the node. 0 is unique."""
    outcomes: Mapping[str, bool | str]
    """By digest, the selectors that the agent has evaluated and that didn't give false."""
    classes: frozenset[str]
    class_errors: Mapping[str, str]
    extended: frozenset[str]
    """The extended resources that it supplies to pods without a claim."""
    taints: tuple[Taint, ...]
    charge: tuple[str, int]
    """The resource that a queue pays for one device, and how much. It may be nothing."""
    counted: bool
    """Whether it adds to the node's accelerators, which it doesn't if others stand for it."""
    remote: bool
    overlapping: bool

    @property
    def shareable(self) -> bool:
        return bool(self.fields["shareable"])

    def value_of(self, attribute: str) -> Hashable:
        """A key that is equal for a node's devices that agree in the attribute. None if absent."""
        if attribute in self.hidden:
            return self.hidden[attribute] or UNIQUE
        value = self.fields["attributes"].get(attribute)
        return None if value is None else (type(value).__name__, str(value))


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    groups: tuple[Group, ...]
    """In the order of the node's devices."""
    counts: tuple[int, ...]
    slices: tuple[int, ...]
    """For each group, a number for the slice that lists its devices together. 0 if none does."""

    def in_order(self, positions: Iterable[int]) -> bool:
        """Whether kube-scheduler tries these groups in their order. It takes slices in any."""
        slices = [self.slices[position] for position in positions]
        return len(slices) < 2 or (len(set(slices)) == 1 and slices[0] > 0)

    def accelerators(self, counts: Iterable[int], least_share: int = 1) -> Counter[str]:
        """What so many devices of each group amount to."""
        total = Counter[str]()
        for group, count in zip(self.groups, counts, strict=True):
            if group.counted and count > 0 and group.charge[1] >= least_share:
                total[group.charge[0]] += group.charge[1] * count
        return total


@dataclass(frozen=True, slots=True, eq=False)
class Inventory:
    groups: tuple[Group, ...] = ()
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    classes: frozenset[str] = frozenset()
    unevaluated_classes: frozenset[str] = frozenset()
    """Those with a selector that our CEL library can't run, and that was taken to match."""
    evaluated: frozenset[str] = frozenset()
    """The digests of the selectors that the agent has evaluated."""


@lru_cache(maxsize=4096)
def read_inventory(content: str) -> Inventory | None:
    """Return None for text that is missing, malformed or over a limit."""
    try:
        given = orjson.loads(content if len(content) <= _LONGEST else "")
        if len(given["groups"]) > MOST_GROUPS or len(given["layouts"]) > MOST_LAYOUTS:
            return None
        groups = {name: _group(name, orjson.dumps(g)) for name, g in given["groups"].items()}
        layouts = {
            int(number): _layout(tuple((groups[name], int(n), int(at)) for name, n, at in entries))
            for number, entries in given["layouts"].items()
        }
        names = (frozenset(map(str, given[key])) for key in ("classes", "unevaluated", "evaluated"))
        return Inventory(tuple(groups.values()), layouts, *names)
    except (ValueError, TypeError, AttributeError, KeyError):
        return None


@lru_cache(maxsize=4096)
def _layout(entries: tuple[tuple[Group, int, int], ...]) -> Layout:
    if not all(0 < count <= MOST_IN_GROUP for _, count, _ in entries):
        raise ValueError
    return Layout(*zip(*entries, strict=True))


@lru_cache(maxsize=8192)
def _group(resource: str, text: bytes) -> Group:
    given = orjson.loads(text)
    if not resource.startswith(PREFIX):
        raise ValueError
    attributes = {
        name: {"version": str(value["version"])} if isinstance(value, dict) else value
        for name, value in given["attributes"].items()
    }
    capacity = {name: str(value) for name, value in given["capacity"].items()}
    fields = {"driver": str(given["driver"]), "shareable": bool(given["shareable"])}
    charged, share = given["charge"]
    return Group(
        resource,
        fields | {"attributes": attributes, "capacity": capacity},
        {name: int(number) for name, number in given["hidden"].items()},
        {name: found is True or str(found) for name, found in given["outcomes"].items()},
        frozenset(given["classes"]),
        {name: str(error) for name, error in given["classErrors"].items()},
        frozenset(map(str, given["extended"])),
        tuple(Taint(*map(str, taint)) for taint in given["taints"]),
        (str(charged), min(max(int(share), 0), 1000)),
        bool(given["counted"]),
        bool(given["remote"]),
        bool(given["overlapping"]),
    )
