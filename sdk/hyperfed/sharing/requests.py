"""Reads what a pod's containers ask of the cards that HAMi or Volcano's vGPU plugin shares out."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT
from hyperfed.sharing.cards import ALL_CORES, HAMI, SCHEMES, VGPU, Scheme

_NAMING = {name: s for s in SCHEMES.values() for name in (s.memory, s.percentage, s.cores)}
_NAMING[VGPU.cards] = VGPU


class CardRequest(NamedTuple):
    """What one container needs on each of `cards` different cards: MiB, or else a percentage."""

    cards: int
    memory: int
    percentage: int
    cores: int

    def memory_of(self, size: int) -> int:
        return self.memory or max(size * self.percentage // 100, 1)

    def share(self, sizes: Iterable[tuple[int, int]]) -> int:
        """Return its charge for each card, in thousandths, given the cards' MiB and slots.

        That is its largest part of a card's memory, cores or slots, on the card where that is most.
        """
        parts = (
            max(UNIT * self.memory // size, UNIT // slots)
            for size, slots in sizes
            if self.memory <= size
        )
        most = max(parts, default=UNIT if self.memory else 1)
        return max(most, UNIT * max(self.percentage, self.cores) // 100, 1)

    def __str__(self) -> str:
        cards = f"{self.cards} GPU{'s' * (self.cards > 1)}"
        if self.cores == ALL_CORES and not self.memory:
            return f"{cards} to itself"
        memory = f"{self.memory} MiB" if self.memory else f"{self.percentage}% of the memory"
        cores = f" and {self.cores}% of the cores" * bool(self.cores)
        return f"{cards} with {memory}{cores} free"


class PodCards(NamedTuple):
    scheme: Scheme
    requests: tuple[CardRequest, ...]


def scheme_named(resource: str) -> Scheme | None:
    """Return the scheme that alone knows the resource. HAMi counts cards by the usual name."""
    return _NAMING.get(resource)


def card_request(scheme: Scheme, given: Mapping[str, int]) -> CardRequest | None:
    """Read one container's amounts, with the defaults of the scheme's webhook and scheduler."""
    names = scheme.memory, scheme.percentage, scheme.cores
    memory, percentage, cores = (given.get(name, 0) // UNIT for name in names)
    implying = names if scheme is HAMI else names[:1]
    cards = given.get(scheme.cards, UNIT * any(name in given for name in implying)) // UNIT
    if scheme is HAMI and scheme.cores not in given:
        whole = percentage == 100 if scheme.percentage in given else scheme.memory not in given
        cores = ALL_CORES * whole
    # Where both are given, HAMi follows the amount and Volcano the percentage.
    memory = 0 if scheme is VGPU and percentage else memory
    percentage = 0 if memory else min(percentage, 100) or 100
    return CardRequest(cards, memory, percentage, min(cores, ALL_CORES)) if cards > 0 else None


def container_requests(
    scheme: Scheme, containers: Iterable[Json]
) -> Iterator[tuple[Json, CardRequest]]:
    for container in containers:
        resources = container.get("resources") or {}
        given = amounts(resources.get("requests")) | amounts(resources.get("limits"))
        if request := card_request(scheme, given):
            yield container, request


def pod_card_requests(scheme: Scheme, spec: Json) -> tuple[CardRequest, ...]:
    """An init container's cards count only beyond what the later containers take anyway."""
    first = spec.get("initContainers") or ()
    lasting = [
        *(c for c in first if c.get("restartPolicy") == "Always"),
        *spec.get("containers", ()),
    ]
    found = [request for _, request in container_requests(scheme, lasting)]
    brief = (c for c in first if c.get("restartPolicy") != "Always")
    for _, request in container_requests(scheme, brief):
        if not any(_covers(other, request) for other in found):
            found.append(request)
    return tuple(found)


def _covers(large: CardRequest, small: CardRequest) -> bool:
    memory = large.percentage == 100 or (
        large.memory >= small.memory and large.percentage >= small.percentage
    )
    return memory and large.cards >= small.cards and large.cores >= small.cores
