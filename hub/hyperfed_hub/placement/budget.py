"""Limits the work that one scheduling decision may do.

Packing is NP-hard, so a search for a gang that doesn't fit could run for hours. The limit counts
work instead of time, which gives the same decision on every machine and in every replay.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

DEFAULT_LIMIT = 100_000
"""A unit is one visit to a bucket of nodes, about half a microsecond."""
CLUSTER_COST = 5
"""The units for looking at one cluster, apart from its buckets."""
STEP_COST = 30
"""The units for any step of a search or a layout, however little it looks at."""


class Budget:
    """The work that a decision may spend on alternatives to its first, greedy choices.

    Pass the same one to every call that belongs to the decision. If a call finds nothing and
    `ran_out` is set, a larger budget might find something. If it isn't set, none would.
    """

    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self.left = limit
        self.spent = 0
        """All the work so far, including the greedy part, which `left` doesn't pay for."""
        self.ran_out = False

    def spend(self, work: int) -> None:
        self.spent += work

    def ration(self, alternatives: Iterable[T], *, free: int = 0) -> Iterator[T]:
        """Yield the first `free` alternatives, and then more until half of `left` is gone.

        What the caller spends on each of the latter comes off `left`. The other half is kept so
        that a hard search for the preferred placement leaves something for the fallbacks.
        """
        kept = 0
        for position, alternative in enumerate(alternatives):
            if position < free:
                yield alternative
                continue
            if position == free:
                kept = max(self.left, 0) // 2
            if self.left <= kept:
                self.ran_out = True
                return
            left, spent = self.left, self.spent
            yield alternative
            self.left = left - (self.spent - spent)
