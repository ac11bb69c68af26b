"""Divides replicas among clusters as Karmada does, with its rounding, so policies carry over."""

import heapq
from collections.abc import Mapping
from enum import Enum, auto
from fractions import Fraction

Counts = dict[str, int]


class Strategy(Enum):
    DUPLICATED = auto()
    STATIC = auto()
    DYNAMIC = auto()
    AGGREGATED = auto()


BY_WEIGHT = (Strategy.STATIC, Strategy.DYNAMIC)


def _names_descend(uid: str) -> bool:
    """Half of all workloads break ties the other way, by the parity of a 32-bit FNV-1a hash."""
    digest = 0x811C9DC5
    for byte in uid.encode():
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return bool(uid) and digest % 2 == 1


def turn_order(names: Mapping[str, object], uid: str) -> list[str]:
    return sorted(names, reverse=_names_descend(uid))


def webster_priority(weight: int, given: int) -> tuple[Fraction, int]:
    """The cluster with the lowest of these gets the next replica."""
    return -Fraction(weight, 2 * given + 1), given


def webster(total: int, weights: Mapping[str, int], uid: str = "") -> Counts:
    weight_sum = sum(weights.values())
    if not weight_sum:
        return {}
    # No cluster ends more than half the clusters' number below its exact share, so start there.
    given = {name: max(total * w // weight_sum - len(weights), 0) for name, w in weights.items()}
    heap = [
        (webster_priority(weights[name], given[name]), turn, name)
        for turn, name in enumerate(turn_order(weights, uid))
    ]
    heapq.heapify(heap)
    for _ in range(total - sum(given.values())):
        _, turn, name = heap[0]
        given[name] += 1
        heapq.heapreplace(heap, (webster_priority(weights[name], given[name]), turn, name))
    return {name: count for name, count in given.items() if count}


def divide(
    strategy: Strategy,
    total: int,
    weights: Mapping[str, int],
    previous: Mapping[str, int],
    uid: str = "",
) -> Counts | None:
    """Replicas for each cluster, or None if they don't all fit.

    `weights` names the candidates. Unless the strategy is STATIC, it holds their free replicas.
    """
    if strategy is Strategy.STATIC:
        return webster(total, weights, uid) or None
    held = {name: count for name, count in previous.items() if name in weights}
    missing = total - sum(held.values())
    if missing < 0:
        return _by_weight(strategy, total, held, {}, uid)
    added = _by_weight(strategy, missing, weights, held, uid)
    if added is None:
        return None
    return {name: held.get(name, 0) + added.get(name, 0) for name in held | added}


def _by_weight(
    strategy: Strategy, total: int, weights: Mapping[str, int], holders: Counts, uid: str
) -> Counts | None:
    if sum(weights.values()) < total:
        return None
    if strategy is Strategy.AGGREGATED:
        enough: Counts = {}
        for name in sorted(weights, key=lambda name: (name not in holders, -weights[name], name)):
            if sum(enough.values()) < total:
                enough[name] = weights[name]
        weights = enough
    return webster(total, weights, uid)
