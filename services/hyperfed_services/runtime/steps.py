"""Runs a long computation in small steps, so that other calls are served between them.

The computation is a generator that yields the rough cost of each step, in microseconds. Costs are
given and not measured, so that a run in virtual time is repeatable.
"""

from collections.abc import Generator
from typing import TypeVar

from hyperfed_services.runtime.clock import yield_to_loop

T = TypeVar("T")
Steps = Generator[int, None, T]

_SLICE = 1000
"""A call takes dozens of rounds of the event loop, and may wait this long in each."""


def at_once(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


async def in_slices(steps: Steps[T]) -> T:
    """Anything may change between two steps. A short computation never pauses."""
    cost = 0
    while True:
        try:
            cost += next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        if cost >= _SLICE:
            cost = 0
            await yield_to_loop()
