"""Tests Karmada's division of replicas, and its rounding."""

import random
from fractions import Fraction

import pytest

from hyperfed_hub.policy.division import Strategy, divide, turn_order, webster
from tests.hub.builders import AGGREGATED, DYNAMIC, job, only, policy, weighted
from tests.hub.world import World

EXAMPLES = [
    (Strategy.STATIC, 13, (3, 2, 1), (), (7, 4, 2)),
    (Strategy.STATIC, 14, (3, 2, 1), (), (7, 5, 2)),
    (Strategy.STATIC, 3, (2, 1), (), (2, 1)),
    (Strategy.DYNAMIC, 12, (20, 12, 6), (), (6, 4, 2)),
    (Strategy.DYNAMIC, 12, (8, 8, 10), (), (4, 4, 4)),
    (Strategy.DYNAMIC, 12, (3, 3, 3), (), ()),
    (Strategy.DYNAMIC, 6, (1, 1, 1), (2, 4, 6), (1, 2, 3)),
    (Strategy.DYNAMIC, 24, (10, 10, 10), (2, 4, 6), (6, 8, 10)),
    (Strategy.AGGREGATED, 12, (6, 8, 10), (), (0, 5, 7)),
    (Strategy.AGGREGATED, 6, (1, 1, 1), (4, 8), (0, 6)),
    (Strategy.AGGREGATED, 24, (6, 6, 20), (4, 8), (10, 14)),
    (Strategy.AGGREGATED, 24, (4, 0, 8, 12), (4, 8), (7, 0, 7, 10)),
]
examples = pytest.mark.parametrize(("strategy", "total", "weights", "before", "after"), EXAMPLES)


def named(numbers):
    return {name: number for name, number in zip("abcd", numbers, strict=False) if number}


@examples
def test_the_twelve_examples(strategy, total, weights, before, after):
    assert divide(strategy, total, named(weights), named(before)) == (named(after) or None)


@pytest.mark.parametrize(
    ("strategy", "total", "weights", "after"), [(*e[:3], e[4]) for e in EXAMPLES[1:] if not e[3]]
)
def test_the_first_runs_through_the_scheduler(strategy, total, weights, after):
    by_capacity = {Strategy.DYNAMIC: DYNAMIC, Strategy.AGGREGATED: AGGREGATED}
    fleet = named(weights) if strategy in by_capacity else dict.fromkeys("abc", total)
    scheduling = by_capacity.get(strategy) or weighted(**named(weights))
    world = World(policy(replicaScheduling=scheduling), job(pods=total), **fleet)
    assert world.running() == named(after)


def test_a_cluster_takes_the_largest_weight_that_matches_it():
    scheduling = weighted(a=1, b=1)
    rules = scheduling["weightPreference"]["staticWeightList"]
    rules.append({"targetCluster": only("a"), "weight": 2})
    world = World(policy(replicaScheduling=scheduling), job(pods=6), a=6, b=6, c=6)
    assert world.running() == {"a": 4, "b": 2}


@pytest.mark.parametrize(("uid", "winner"), [("", "a"), ("a", "a"), ("b", "b")])
def test_ties_follow_the_parity_of_the_uid_hash(uid, winner):
    assert webster(1, {"a": 1, "b": 1}, uid) == {winner: 1}


def test_the_shortcut_equals_handing_out_one_at_a_time():
    rng = random.Random(1)
    for trial in range(300):
        weights = {
            f"c{n}": rng.choice((1, 2, 3, rng.randint(0, 500))) for n in range(trial % 8 + 1)
        }
        total, uid = rng.randint(0, 120), str(trial)
        given = dict.fromkeys(turn_order(weights, uid), 0)
        for _ in range(total if any(weights.values()) else 0):
            best = max(given, key=lambda c: (Fraction(weights[c], 2 * given[c] + 1), -given[c]))
            given[best] += 1
        assert webster(total, weights, uid) == {name: n for name, n in given.items() if n}
