"""Fits pods on the single cards of nodes whose GPUs HAMi or Volcano's vGPU plugin shares out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hyperfed.quantity import UNIT
from hyperfed.sharing.cards import ALL_CORES, MAX_CARDS, PARTS, VGPU
from hyperfed.sharing.requests import CardRequest, PodCards

_MOST_PODS = 1024
"""No more are tried on one node, whatever it reports."""

_Columns = tuple[int, ...]
"""Where a node's amounts have a card's slots, memory, cores and size."""


class CardFit(NamedTuple):
    """A pod's requests for cards, in the columns of one node table."""

    pod: PodCards
    cards: tuple[_Columns, ...]

    @classmethod
    def of(cls, pod: PodCards, column: Mapping[str, int]) -> "CardFit":
        names = ([pod.scheme.column(card, part) for part in PARTS] for card in range(MAX_CARDS))
        whole = (own for own in names if all(name in column for name in own))
        return cls(pod, tuple(tuple(column[name] for name in own) for own in whole))

    def room(self, free: Sequence[int], most: int) -> int:
        """How many such pods fit on a node, up to `most`."""
        if len(self.pod.requests) == 1:
            [request] = self.pod.requests
            room = [_room(free, card, request) for card in self.cards]
            # Then it makes no difference which cards the scheduler picks.
            if request.cards == 1 or max(room, default=0) <= 1:
                return min(sum(room) // request.cards, most)
        left, count = list(free), 0
        while count < min(most, _MOST_PODS) and self._take(left):
            count += 1
        return count

    def take(self, free: list[int], pods: int) -> None:
        for _ in range(pods):
            self._take(free)

    def most_free(self, free: Sequence[int]) -> tuple[int, int]:
        """The MiB and the cores of the card that has the most memory free, and can take a pod."""
        open_ = (c for c in self.cards if free[c[0]] > 0 and free[c[2]] > 0)
        return max(
            ((max(free[c[1]], 0) // UNIT, free[c[2]] // UNIT) for c in open_), default=(0, 0)
        )

    def _take(self, free: list[int]) -> bool:
        for request in self.pod.requests:
            # By default Volcano starts from the last card, and HAMi from the least used.
            cards = [card for card in reversed(self.cards) if _room(free, card, request)]
            if len(cards) < request.cards:
                return False
            if self.pod.scheme is not VGPU:
                cards.sort(key=lambda card: (-free[card[0]], -free[card[1]], -free[card[2]]))
            for slots, memory, cores, size in cards[: request.cards]:
                free[slots] -= UNIT
                free[memory] -= UNIT * request.memory_of(free[size] // UNIT)
                free[cores] -= UNIT * request.cores
        return True


def _room(free: Sequence[int], card: _Columns, request: CardRequest) -> int:
    """How many such containers the card takes. Even one that asks for no cores needs some left."""
    slots, memory, cores, size = (free[column] // UNIT for column in card)
    if slots <= 0 or cores <= 0 or memory <= 0 or (request.cores == ALL_CORES and memory < size):
        return 0
    count = min(
        slots, memory // request.memory_of(size), cores // request.cores if request.cores else slots
    )
    return min(count, 1) if request.cores == ALL_CORES else count
