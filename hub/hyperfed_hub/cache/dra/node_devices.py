"""Counts and takes the DRA devices of pods, in the free amounts of a node table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from hyperfed.dra.claims import read_spec
from hyperfed.dra.inventory import LAYOUT, PREFIX, Inventory, Layout
from hyperfed.kinds.podsets import DeviceClaim
from hyperfed.quantity import UNIT
from hyperfed_hub.cache.dra.aborts import fault_of_all
from hyperfed_hub.cache.dra.allocator import (
    Counts,
    Option,
    OrderError,
    Request,
    SearchTooLongError,
    UnknownResultError,
    allocate,
    order_matters,
    requests_on,
)
from hyperfed_hub.cache.dra.selection import select

Free = tuple[int, ...]

_MANY = 1 << 62
_STATES_KEPT = 1024
_MOST_OUTCOMES = 256
_NO_LAYOUT = Layout((), (), ())


class Room(NamedTuple):
    pods: int
    """How many a node is sure to take, whichever devices its scheduler gives them."""
    doubt: type[UnknownResultError] | None = None
    """Why it may take more."""


class NodeDevices:
    """An inventory, with the columns that a node table has for it. Like clusters share one."""

    def __init__(self, inventory: Inventory, resources: tuple[str, ...]) -> None:
        self.inventory = inventory
        self.column = column = {name: position for position, name in enumerate(resources)}
        own = [position for name, position in column.items() if name.startswith(PREFIX)]
        self.span = slice(own[0], own[-1] + 1) if own else slice(0)
        self._layout_column = column.get(LAYOUT)
        self.layouts = {
            number: (layout, tuple(column[group.resource] for group in layout.groups))
            for number, layout in inventory.layouts.items()
            if all(group.resource in column for group in layout.groups)
        }
        """Each with the column of each of its groups."""
        groups = [group for group in inventory.groups if group.resource in column]
        self.accelerators = [column[group.resource] for group in groups if group.charge[1]]
        self.charged = frozenset(group.charge[0] for group in groups)
        self.extended = frozenset(name for group in groups for name in group.extended)
        """The resources that some devices supply to pods without a claim."""

    def on(self, free: Free) -> tuple[Layout, tuple[int, ...], Counts]:
        """A node's layout, the columns of that, and its free devices."""
        number = 0 if self._layout_column is None else free[self._layout_column]
        layout, columns = self.layouts.get(number, (_NO_LAYOUT, ()))
        return layout, columns, tuple(max(free[column] // UNIT, 0) for column in columns)

    def gpus(self, free: Free) -> Counter[str]:
        """The accelerators that DRA has free on a node, by the names that quota gives them."""
        layout, _, counts = self.on(free)
        return layout.accelerators(counts)

    def supply(self, free: Free, resource: str) -> int:
        """What a node's devices have free for pods that request an extended resource."""
        layout, _, counts = self.on(free)
        pairs = zip(layout.groups, counts, strict=True)
        return UNIT * sum(
            n for group, n in pairs if resource in group.extended and not group.taints
        )


node_devices = lru_cache(maxsize=2048)(NodeDevices)


class DeviceAsk:
    """What one pod asks of a node's devices. Pods that share a claim get its devices once."""

    def __init__(
        self,
        devices: NodeDevices,
        claims: tuple[DeviceClaim, ...],
        extended: tuple[tuple[str, int], ...],
    ) -> None:
        self.claims, self.extended = claims, extended
        self._devices, self._span = devices, devices.span
        self._rooms: dict[Free, Room] = {}
        self._requests: dict[tuple[Layout, bool], tuple[Request, ...]] = {}
        inventory = devices.inventory
        selections = [
            (claim, select(choice, inventory))
            for claim in claims
            for choice in read_spec(claim.devices).choices
        ]
        erring = {g for _, found in selections for g, miss in found.misses.items() if miss.error}
        self.erring = frozenset(
            number
            for number, layout in inventory.layouts.items()
            if erring & {*layout.groups} or self.fault_on(layout)
        )
        """The layouts on which a selector or an `All` can fail. kube-scheduler then gives up."""
        self.shared = tuple(
            {
                claim.shared: None
                for claim, found in selections
                if claim.shared and not all(group.remote for group in found.usable)
            }
        )
        """The shared claims whose devices would hold all their pods to one node."""
        wanted = {group for _, found in selections for group in found.usable}
        wanted.update(g for g in inventory.groups if not g.extended.isdisjoint(dict(extended)))
        columns = {devices.column.get(group.resource) for group in wanted}
        self.accelerators = [column for column in devices.accelerators if column in columns]

    def fault_on(self, layout: Layout) -> str:
        specs, inventory = (read_spec(c.devices) for c in self.claims), self._devices.inventory
        return next(filter(None, (fault_of_all(spec, inventory, layout) for spec in specs)), "")

    def room(self, free: Free) -> Room:
        """What a node's DRA devices have room for."""
        if (room := self._rooms.get(key := free[self._span])) is None:
            if len(self._rooms) > _STATES_KEPT:
                self._rooms.clear()
            layout, _, counts = self._devices.on(free)
            room = self._rooms[key] = self._count(layout, counts)
        return room

    def per_node(self, free: Free, most: int) -> int:
        count = self.room(free).pods
        if self.extended:
            for column, amount in self._from_plugins(self._devices.on(free)[0]):
                count = min(count, 0 if column is None else free[column] // amount)
        return count if count < most else most

    def take(self, free: list[int], pods: int) -> None:
        """Takes from `free` the devices of as many of these pods as fit."""
        layout, _, before = self._devices.on(tuple(free))
        after = (before, *islice(self._one_by_one(layout, before), pods))[-1]
        self._leave(free, after, pods)

    def outcomes(self, free: Free, *, every: bool) -> list[Free]:
        """What one such pod may leave of a node, as `allocate` says it."""
        layout, _, before = self._devices.on(free)
        if any(column is None or free[column] < n for column, n in self._from_plugins(layout)):
            return []
        results = []
        for after in allocate(self._on(layout, True), layout, before, every=every):
            self._leave(left := list(free), after, 1)
            results.append(tuple(left))
        return results

    def beside(self, others: Iterable["DeviceAsk"]) -> "DeviceAsk":
        """The same, without the shared claims that these pods have got devices for."""
        met = {claim.shared for other in others for claim in other.claims if claim.shared}
        claims = tuple([claim for claim in self.claims if claim.shared not in met])
        return device_ask(self._devices, claims, self.extended)

    def _leave(self, free: list[int], after: Counts, pods: int) -> None:
        layout, columns, before = self._devices.on(tuple(free))
        for column, had, left in zip(columns, before, after, strict=True):
            free[column] -= (had - left) * UNIT
        for plugin, amount in self._from_plugins(layout):
            if plugin is not None:
                free[plugin] -= amount * pods

    def _from_plugins(self, layout: Layout) -> Iterator[tuple[int | None, int]]:
        for resource, amount in self.extended:
            if not any(resource in group.extended for group in layout.groups):
                yield self._devices.column.get(resource), amount

    def _count(self, layout: Layout, free: Counts) -> Room:
        count, states, every = 0, {free}, order_matters(requests := self._on(layout, True))
        try:
            while all(allocate(requests, layout, state, one_of=len(states)) for state in states):
                before, states = states, self._following(requests, layout, states, every=every)
                count, requests = count + 1, self._on(layout, False)
                if states == before and count > 1:
                    return Room(_MANY)
                if not states:
                    raise SearchTooLongError
            if any(allocate(requests, layout, state, one_of=len(states)) for state in states):
                raise OrderError
        except UnknownResultError as error:
            return Room(count, type(error))
        return Room(count)

    @staticmethod
    def _following(
        requests: Sequence[Request], layout: Layout, states: set[Counts], *, every: bool
    ) -> set[Counts]:
        """What one more pod may leave of any of these. Empty if there are too many results."""
        found = set[Counts]()
        try:
            for free in states:
                found.update(allocate(requests, layout, free, every=every, one_of=len(states)))
        except SearchTooLongError:
            return set()
        return found if len(found) <= _MOST_OUTCOMES else set()

    def _one_by_one(self, layout: Layout, free: Counts) -> Iterator[Counts]:
        """Yields what is free after each pod. That never ends if the pods take nothing."""
        first = True
        with suppress(UnknownResultError):
            while after := allocate(self._on(layout, first), layout, free):
                yield (free := after[0])
                first = False

    def _on(self, layout: Layout, first: bool) -> Sequence[Request]:
        if (layout, first) not in self._requests:
            specs = (read_spec(c.devices) for c in self.claims if first or not c.shared)
            own = (r for spec in specs for r in requests_on(spec, self._devices.inventory, layout))
            self._requests[layout, first] = (*own, *_extended_requests(self.extended, layout))
        return self._requests[layout, first]


def order_matters_on(free: Free, asks: Sequence[DeviceAsk]) -> bool:
    return order_matters(r for ask in asks for r in ask._on(ask._devices.on(free)[0], True))


def _extended_requests(amounts: Sequence[tuple[str, int]], layout: Layout) -> Iterator[Request]:
    for resource, amount in amounts:
        supplying = {i: g for i, g in enumerate(layout.groups) if resource in g.extended}
        if supplying:
            usable = tuple(position for position, group in supplying.items() if not group.taints)
            yield Request((Option(-(-amount // UNIT), usable),))


device_ask = lru_cache(maxsize=4096)(DeviceAsk)
