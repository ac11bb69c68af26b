"""Selects the clusters over which a group's pods may be spread.

A policy's spread constraints bound how many clusters, regions, zones or providers are used.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice, product
from typing import NamedTuple

from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.placement.budget import CLUSTER_COST, STEP_COST, Budget
from hyperfed_hub.placement.search import Limit

_MOST_TRIES = 200
_FREE_TRIES = 4


class Selection(NamedTuple):
    clusters: list[str]
    required: int
    """The first this many are needed to reach the limits' minimums."""


def copies_of(limits: Iterable[Limit]) -> list[Limit]:
    return [replace(limit, taken=dict(limit.taken)) for limit in limits]


def selections(
    ordered: Sequence[str], capacity: Mapping[str, int], limits: Sequence[Limit], budget: Budget
) -> Iterator[Selection]:
    """Yield the longest sublists that the limits allow, those of the largest domains first."""
    wide = [limit for limit in limits if limit.domains and limit.maximum < UNLIMITED]
    choices = [_domain_choices(limit, ordered, capacity) for limit in wide]
    budget.spend(sum(map(len, choices)))
    for allowed in budget.ration(islice(product(*choices), _MOST_TRIES), free=_FREE_TRIES):
        budget.spend(STEP_COST + CLUSTER_COST * len(ordered))
        pool = [
            name
            for name in ordered
            if all(limit.domain(name) in ok for limit, ok in zip(wide, allowed, strict=True))
        ]
        if selection := select(pool, limits):
            yield selection


def _domain_choices(
    limit: Limit, clusters: Iterable[str], capacity: Mapping[str, int]
) -> list[set[str]]:
    sizes: Counter[str] = Counter()
    for name in clusters:
        if limit.domain(name) not in limit.taken:
            sizes[limit.domain(name)] += capacity[name]
    count = min(max(limit.maximum - len(limit.taken), 0), len(sizes))
    chosen = combinations([domain for domain, _ in sizes.most_common()], count)
    return [{*domains, *limit.taken} for domains in islice(chosen, _MOST_TRIES)]


def select(pool: Sequence[str], limits: Sequence[Limit]) -> Selection | None:
    limits = copies_of(limits)
    chosen: dict[str, None] = {}

    def choose(name: str) -> None:
        if name not in chosen and all(limit.allows(name) for limit in limits):
            chosen[name] = None
            for limit in limits:
                limit.add(name)

    # Regions before clusters: a cluster in a new region serves both minimums.
    for short in sorted(limits, key=lambda limit: limit.domains is None):
        for name in pool:
            if short.missing and short.domain(name) not in short.taken:
                choose(name)
    required = len(chosen)
    for name in pool:
        choose(name)
    return None if any(limit.missing for limit in limits) else Selection(list(chosen), required)
