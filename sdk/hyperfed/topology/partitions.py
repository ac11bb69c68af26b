"""Says in which domain each partition of a pod set runs.

The pods of a pod set have one template, so they can't be given different node affinities in
advance. They are created with a scheduling gate instead, and the agent adds each pod's affinity
when it lifts that. It reads the domains from an annotation of the job.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import orjson

from hyperfed.selectors import Requirement, Selector
from hyperfed.topology.constraints import PodIndex


class Partitions(NamedTuple):
    """It is part of the stored record."""

    size: int
    pod_index: PodIndex
    domains: tuple[Selector, ...]
    runs: tuple[tuple[int, int], ...]
    """From partition 0 on: a position in `domains`, and how many partitions in a row go there."""

    @classmethod
    def of(cls, size: int, pod_index: PodIndex, each: list[Selector]) -> "Partitions":
        """`each` has the domain of every partition."""
        positions: dict[Selector, int] = {}
        runs = tuple(
            (positions.setdefault(domain, len(positions)), sum(1 for _ in run))
            for domain, run in groupby(each)
        )
        return cls(size, pod_index, tuple(positions), runs)

    def domain_of(self, partition: int) -> Selector:
        """Partitions beyond those that the hub has placed use the same domains again."""
        partition %= sum(count for _, count in self.runs)
        for position, count in self.runs:
            if (partition := partition - count) < 0:
                return self.domains[position]
        raise AssertionError("the runs cover every partition")


def write_mark(by_task: Mapping[str, Partitions]) -> str:
    return orjson.dumps(by_task, default=tuple).decode()


@lru_cache(maxsize=64)
def read_mark(text: str) -> Mapping[str, Partitions]:
    """Return nothing if someone has spoiled the annotation."""
    try:
        return {task: _partitions(*fields) for task, fields in orjson.loads(text).items()}
    except (AttributeError, TypeError, ValueError):
        return {}


def _partitions(
    size: int,
    index: tuple[list[tuple[str, int]], int],
    domains: list[list[tuple[str, str, list[str]]]],
    runs: list[tuple[int, int]],
) -> Partitions:
    factors, first = index
    read = Partitions(
        int(size),
        PodIndex(tuple((str(key), int(factor)) for key, factor in factors), int(first)),
        tuple(
            tuple(Requirement(key, operator, tuple(values)) for key, operator, values in domain)
            for domain in domains
        ),
        tuple((int(position), int(count)) for position, count in runs),
    )
    sound = all(0 <= position < len(domains) and count > 0 for position, count in read.runs)
    if not (sound and read.runs and read.size > 0):
        raise ValueError("not a table of partitions")
    return read
