"""Adds randomness to a backoff, so that clients that failed together don't retry together.

It is apart from `backoff`, which code that must be deterministic imports.
"""

import random

from hyperfed.backoff import doubling


def jittered(failures: int, first: float, limit: float) -> float:
    """`doubling`, changed by up to a quarter either way."""
    return doubling(failures, first, limit) * random.uniform(0.75, 1.25)
