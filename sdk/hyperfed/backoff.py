"""Growing pauses between tries."""

import random


def doubling(failures: int, first: float, limit: float) -> float:
    """The pause after so many failures in a row, counted from one."""
    return min(first * 2.0 ** min(failures - 1, 32), limit)


def jittered(failures: int, first: float, limit: float) -> float:
    """`doubling`, spread so that those who failed together don't return together."""
    return doubling(failures, first, limit) * random.uniform(0.75, 1.25)
