"""Measures how often the planner misses a placement that exists.

Run it with `python -m tests.hub.placement.miss_rate`.
"""

import random
import sys

from tests.hub.placement.exhaustive import planned, random_problem, solvable

KINDS = {
    "alike pods": {},
    "alike pods, several automatic splits": {"most_auto": 3},
    "mixed pods": {"mixed": True},
}


def misses(kind, count, seed=1):
    """Those that it misses, of `count` problems that have an answer."""
    rng, missed = random.Random(seed), []
    while count:
        problem = random_problem(rng, **KINDS[kind])
        several = sum(part.mode == "auto" for part in problem.parts) > 1
        if several == ("most_auto" in KINDS[kind]) and solvable(problem):
            count -= 1
            missed += [] if planned(problem) else [problem]
    return missed


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for kind in KINDS:
        missed = len(misses(kind, count))
        print(f"{kind}: {missed} of {count} missed ({missed / count:.2%})")
