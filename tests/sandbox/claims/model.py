"""Models kube-scheduler device by device, to find every outcome that its choices allow.

One run of the real one shows only one of them. The model shares no code with the hub, and each
selector comes with its meaning in Python, in which a KeyError stands for an error of CEL.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, permutations
from typing import NamedTuple

ALL = "All"


class Selector(NamedTuple):
    expression: str
    passes: Callable


@dataclass(eq=False)
class Device:
    driver: str
    name: str
    attributes: dict
    """A version is a tuple."""
    memory: int = 0
    """In GiB."""
    used: bool = False


@dataclass(eq=False)
class Node:
    name: str
    cpu: int
    used_cpu: int
    slices: list[list[Device]]

    @property
    def devices(self):
        return list(chain(*self.slices))


class Choice(NamedTuple):
    device_class: str
    count: int | str
    selectors: tuple[Selector, ...]


@dataclass(eq=False)
class Claim:
    name: str
    requests: list[list[Choice]]
    constraints: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    """Each attribute to match, with the positions of the requests that must."""
    shared: bool = False
    allocated: tuple[Node, Device] | None = None


@dataclass(eq=False)
class Task:
    pods: int
    cpu: int
    claims: tuple[Claim, ...]


class AbortError(Exception):
    """The scheduler gives up on the pod, whatever the other nodes have."""


class ErraticError(Exception):
    """Kubernetes 1.34 goes wrong if it goes back on `All`, or has it as a later alternative."""


class Model:
    def __init__(self, nodes, classes):
        self.nodes, self._classes = nodes, classes
        self.erratic = False
        """Whether a search has come to an ErraticError, which it takes for a lack of room."""
        self._allocations = cache(self._allocations)

    def can_end(self, tasks, *, bound, hinted=None, required=None):
        """Whether some order binds all pods, or else whether some order leaves one pending.

        `hinted` and `required` have the names of each task's nodes.
        """

        @cache
        def search(left, state):
            if not any(left):
                return bound
            for n, task in enumerate(tasks):
                if not left[n]:
                    continue
                moves, may_fail = self.moves(task, state, required and required[n])
                if may_fail and not bound:
                    return True
                liked = [move for move in moves if hinted and move[0].name in hinted[n]]
                rest = (*left[:n], left[n] - 1, *left[n + 1 :])
                if any(search(rest, after) for _, after in liked or moves):
                    return True
            return False

        return search(tuple(task.pods for task in tasks), self.start(tasks))

    def start(self, tasks):
        """For each node: its free CPUs, its devices in use, and the shared claims that it has."""
        held = [claim for task in tasks for claim in task.claims if claim.allocated]
        return tuple(
            (
                node.cpu - node.used_cpu,
                frozenset(device for device in node.devices if device.used),
                frozenset(claim for claim in held if claim.allocated[0].name == node.name),
            )
            for node in self.nodes
        )

    def moves(self, task, state, required=None):
        """Return each node and state that one pod may lead to, and whether it may stay pending."""
        held = {claim for _, _, own in state for claim in own if claim in task.claims}
        wanted = tuple(claim for claim in task.claims if claim not in held)
        if any(choice.device_class not in self._classes for choice in _choices(wanted)):
            return [], True
        moves, may_abort = [], False
        for n, (node, (cpu, used, own)) in enumerate(zip(self.nodes, state, strict=True)):
            if cpu < task.cpu or (required and node.name not in required):
                continue
            results = self._allocations(node, wanted, used)
            if results == [AbortError]:
                return [], True
            may_abort |= AbortError in results
            shared = own | {claim for claim in wanted if claim.shared}
            for taken in results if held <= own else ():
                if taken not in (None, AbortError):
                    moves.append(
                        (node, (*state[:n], (cpu - task.cpu, taken, shared), *state[n + 1 :]))
                    )
        return moves, may_abort or not moves

    def _allocations(self, node, claims, used):
        """The scheduler keeps slices in Go maps, so it may go through them in any order."""
        results = {}
        for slices in permutations(node.slices):
            try:
                results[_Allocation(list(chain(*slices)), claims, used, self._selects).run()] = None
            except AbortError:
                results[AbortError] = None
            except ErraticError:
                results[None], self.erratic = None, True
        return list(results)

    def _selects(self, choice, device):
        selectors = (*self._classes[choice.device_class], *choice.selectors)
        try:
            return all(selector.passes(device) for selector in selectors)
        except KeyError:
            raise AbortError from None

    def has_faulty_claim(self, tasks):
        """Whether the scheduler would abort if it came to the wrong device."""
        claims = {claim for task in tasks for claim in task.claims if not claim.allocated}
        try:
            return any(self._all_disagrees(c, node) for c in claims for node in self.nodes)
        except AbortError:
            return True

    def _all_disagrees(self, claim, node):
        selected = [
            {c: [d for d in node.devices if self._selects(c, d)] for c in choices}
            for choices in claim.requests
        ]
        for n, choices in enumerate(selected):
            for whole in (devices for c, devices in choices.items() if c.count == ALL and devices):
                own = dict.fromkeys(whole, (claim, n))
                earlier = ({d: (claim, m)} for m in range(n) for d in chain(*selected[m].values()))
                if not all(_agree(other | own) for other in ({}, *filter(_agree, earlier))):
                    return True
        return False


class _Allocation:
    """One pod's claims on one node. `taken` has the claim and the request of each device so far."""

    def __init__(self, devices, claims, used, selects):
        self._devices, self._used, self._selects = devices, used, selects
        self._requests = [(claim, n) for claim in claims for n in range(len(claim.requests))]
        self._everything = {
            choice: [device for device in devices if selects(choice, device)]
            for choice in _choices(claims)
            if choice.count == ALL
        }
        self._went_back_on_all = False

    def run(self):
        found = self._meet(0, {})
        if found is not None and self._went_back_on_all:
            raise ErraticError
        return None if found is None else self._used.union(found)

    def _meet(self, position, taken):
        if position == len(self._requests):
            return taken
        claim, n = self._requests[position]
        for rank, choice in enumerate(claim.requests[n]):
            if choice.count != ALL:
                found = self._take(position, choice, choice.count, 0, taken)
            elif {*self._everything[choice]} - self._used - taken.keys():
                if rank:
                    raise ErraticError
                found = self._take_all(position, self._everything[choice], taken)
                self._went_back_on_all |= not found
            else:
                continue
            if found:
                return found
        return None

    def _take_all(self, position, wanted, taken):
        for device in wanted:
            if device in self._used or device in taken:
                return None
            if not _agree(taken := taken | {device: self._requests[position]}):
                raise AbortError
        return self._meet(position + 1, taken)

    def _take(self, position, choice, count, first, taken):
        if not count:
            return self._meet(position + 1, taken)
        for n, device in enumerate(self._devices[first:], first + 1):
            if device in self._used or device in taken or not self._selects(choice, device):
                continue
            more = taken | {device: self._requests[position]}
            if _agree(more) and (found := self._take(position, choice, count - 1, n, more)):
                return found
        return None


def _choices(claims):
    return [choice for claim in claims for request in claim.requests for choice in request]


def _agree(taken):
    for claim in {claim for claim, _ in taken.values()}:
        for attribute, requests in claim.constraints:
            values = {
                device.attributes.get(attribute)
                for device, (owner, n) in taken.items()
                if owner is claim and n in requests
            }
            if None in values or len(values) > 1:
                return False
    return True
