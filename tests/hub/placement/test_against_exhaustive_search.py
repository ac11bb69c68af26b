"""Tests the planner on small fleets, where every placement can be tried."""

import random

import pytest

from tests.hub.placement.exhaustive import planned, random_problem, solvable
from tests.hub.placement.miss_rate import KINDS, misses


def test_with_alike_pods_it_finds_every_placement():
    assert misses("alike pods", 400) == []


@pytest.mark.parametrize(("kind", "percent"), list(zip(list(KINDS)[1:], (1, 3), strict=True)))
@pytest.mark.long
def test_otherwise_it_misses_few(kind, percent):
    assert len(misses(kind, 200)) <= 2 * percent


@pytest.mark.parametrize("kind", KINDS)
def test_it_places_nothing_where_no_placement_exists(kind):
    rng = random.Random(2)
    problems = (random_problem(rng, **KINDS[kind]) for _ in range(150))
    hopeless = [problem for problem in problems if not solvable(problem)]
    assert len(hopeless) > 30
    assert not any(map(planned, hopeless))
