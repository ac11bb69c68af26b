"""Allocates one pod's claims on one node, with the result that kube-scheduler's allocator has.

Like that one, it takes the first devices that will do, and goes back when a later request fails.
It chooses how many to take of each group rather than which, so its search is far smaller.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import add
from typing import NamedTuple

from hyperfed.dra.claims import ALL, Choice, ClaimSpec
from hyperfed.dra.inventory import UNIQUE, Inventory, Layout
from hyperfed_hub.cache.dra.selection import select

Counts = tuple[int, ...]
"""A number of devices for each group of a layout."""
_Values = tuple[Hashable, ...]
"""For each of a claim's constraints, the value that its devices so far have, or None."""

MOST_IN_CLAIM = 32
_MOST_STEPS = 2000
_MOST_SHARED_STEPS = 20_000


class UnknownResultError(Exception):
    """The hub can't tell what kube-scheduler would do."""


class SearchTooLongError(UnknownResultError):
    pass


class OrderError(UnknownResultError):
    """One more pod fits or not, depending on which devices the earlier ones were given."""


class ErraticError(UnknownResultError):
    """Kubernetes 1.34 would come to one of its two faults with `allocationMode: All`.

    It keeps such a request's devices when it goes back on it. And where such a request is an
    alternative but not the first, it goes on with the first one after one device.
    """


class Option(NamedTuple):
    """One choice of a request, on one layout."""

    devices: int
    groups: tuple[int, ...]
    """The positions of those that it may take from."""
    admin_access: bool = False
    constraints: tuple[tuple[int, str], ...] = ()
    """The position and the attribute of each that applies."""
    takes_all: bool = False
    is_fallback: bool = False


class Request(NamedTuple):
    options: tuple[Option, ...]
    begins_claim: bool = True
    constraints: int = 0
    """How many its claim has."""


def requests_on(spec: ClaimSpec, inventory: Inventory, layout: Layout) -> tuple[Request, ...]:
    return tuple(
        Request(
            tuple(filter(None, (option_on(spec, choice, inventory, layout) for choice in choices))),
            position == 0,
            len(spec.constraints),
        )
        for position, choices in enumerate(spec.requests)
    )


def option_on(
    spec: ClaimSpec, choice: Choice, inventory: Inventory, layout: Layout
) -> Option | None:
    """Return None if not even an empty node has enough devices for it."""
    selected, usable, _ = select(choice, inventory)
    count = choice.devices
    if count == ALL:
        count = sum(n for g, n in zip(layout.groups, layout.counts, strict=True) if g in selected)
    groups = tuple(position for position, group in enumerate(layout.groups) if group in usable)
    if not 0 < count <= min(MOST_IN_CLAIM, sum(layout.counts[position] for position in groups)):
        return None
    constraints = ((i, c.attribute) for i, c in enumerate(spec.constraints) if c.covers(choice))
    takes_all = choice.devices == ALL
    fallback = takes_all and all(choice != choices[0] for choices in spec.requests)
    return Option(count, groups, choice.admin_access, tuple(constraints), takes_all, fallback)


def order_matters(requests: Iterable[Request]) -> bool:
    """Whether the choice of devices for some of these requests can leave fewer for the others.

    It can't if those that overlap ask for the same devices, and each claim's agree in one way.
    """
    claim, wanted, agreeing = 0, dict[int, Hashable](), dict[int, Hashable]()
    for request in requests:
        claim += request.begins_claim
        if len(request.options) > 1 or (wanted and any(o.takes_all for o in request.options)):
            return True
        for _, groups, admin_access, constraints, *_ in request.options:
            if constraints and agreeing.setdefault(claim, constraints) != constraints:
                return True
            own = groups, admin_access, constraints and claim
            if any(wanted.setdefault(group, own) != own for group in groups):
                return True
    return False


def allocate(
    requests: Sequence[Request],
    layout: Layout,
    free: Counts,
    *,
    every: bool = False,
    one_of: int = 1,
) -> tuple[Counts, ...]:
    """Return what may be free afterwards, which is nothing if they don't fit.

    That is one result, or with `every` one for each order in which kube-scheduler may come to the
    devices. `one_of` is how many such searches share a limit. Raises UnknownResultError.
    """
    steps = min(_MOST_STEPS, _MOST_SHARED_STEPS // one_of)
    if not isinstance(results := _allocated(tuple(requests), layout, free, every, steps), tuple):
        raise results
    return results


@lru_cache(maxsize=16384)
def _allocated(
    requests: tuple[Request, ...], layout: Layout, free: Counts, every: bool, steps: int
) -> tuple[Counts, ...] | type[UnknownResultError]:
    if not all(request.options for request in requests):
        return ()
    search = _Search(requests, layout, every, steps)
    try:
        results = search.run(0, free, (), ())
    except UnknownResultError as error:
        return type(error)
    return ErraticError if results and search.went_back_on_all else results


class _Search:
    def __init__(
        self, requests: Sequence[Request], layout: Layout, every: bool, steps: int
    ) -> None:
        self._requests, self._layout, self._every = requests, layout, every
        self._known: dict[Hashable, tuple[Counts, ...]] = {}
        self._steps_left = steps
        self.went_back_on_all = False

    def run(
        self, position: int, free: Counts, in_claim: Counts, values: _Values
    ) -> tuple[Counts, ...]:
        """`in_claim` is what the claim has so far, since it can't get one device twice."""
        if position == len(self._requests):
            return (free,)
        request = self._requests[position]
        if request.begins_claim:
            in_claim, values = (0,) * len(free), (None,) * request.constraints
        if (state := (position, free, in_claim, values)) not in self._known:
            options = (o for o in request.options if sum(in_claim) + o.devices <= MOST_IN_CLAIM)
            results = (self._with(option, *state) for option in options)
            self._known[state] = next(filter(None, results), ())
        return self._known[state]

    def _with(
        self, option: Option, position: int, free: Counts, in_claim: Counts, values: _Values
    ) -> tuple[Counts, ...]:
        layout, results = self._layout, dict[Counts, None]()
        room = [total - had for total, had in zip(layout.counts, in_claim, strict=True)]
        room = room if option.admin_access else list(map(min, room, free))
        begins_all = option.takes_all and any(room[group] for group in option.groups)
        if begins_all and option.is_fallback:
            raise ErraticError
        first_only = not self._every or layout.in_order(g for g in option.groups if room[g])
        for picks, bound in self._picks(option, option.groups, option.devices, room, values):
            taken = [picks.get(group, 0) for group in range(len(free))]
            left = tuple(
                n if option.admin_access or group.shareable else n - used
                for n, used, group in zip(free, taken, layout.groups, strict=True)
            )
            later = self.run(position + 1, left, tuple(map(add, in_claim, taken)), bound)
            results |= dict.fromkeys(later)
            if results and first_only:
                break
        self.went_back_on_all |= begins_all and not results
        return tuple(results)

    def _picks(
        self, option: Option, groups: Sequence[int], need: int, room: list[int], values: _Values
    ) -> Iterator[tuple[dict[int, int], _Values]]:
        """Yields each way to take `need` devices from `groups`, with the most from the first."""
        if not need:
            yield {}, values
            return
        rest = sum(room[group] for group in groups)
        for position, group in enumerate(groups):
            rest -= room[group]
            for count in range(min(need, room[group]), max(need - rest, 1) - 1, -1):
                self._steps_left -= 1
                if self._steps_left < 0:
                    raise SearchTooLongError
                if (bound := self._bound(option, group, count, values)) is not None:
                    later = self._picks(option, groups[position + 1 :], need - count, room, bound)
                    yield from (({group: count} | picks, last) for picks, last in later)

    def _bound(self, option: Option, group: int, count: int, values: _Values) -> _Values | None:
        bound = list(values)
        for position, attribute in option.constraints:
            value, earlier = self._layout.groups[group].value_of(attribute), values[position]
            if value is None or earlier not in (None, value):
                return None
            if value == UNIQUE and (earlier or count > 1):
                return None
            bound[position] = value
        return tuple(bound)
