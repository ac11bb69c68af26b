"""Lets equal nodes share one copy of their labels and amounts, to save memory in large fleets."""

import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeVar, cast

from hyperfed.pods import HOSTNAME
from hyperfed.selectors import Selector

V = TypeVar("V")


@lru_cache(maxsize=1 << 14)
def _shared(items: frozenset[tuple[str, object]]) -> Mapping[str, object]:
    return {sys.intern(k): sys.intern(v) if isinstance(v, str) else v for k, v in sorted(items)}


def shared(mapping: Mapping[str, V]) -> Mapping[str, V]:
    """An equal mapping, which nobody may change."""
    return cast("Mapping[str, V]", _shared(frozenset(mapping.items())))


def shared_values(selector: Selector) -> Selector:
    """An equal selector. It may list hundreds of hosts, whose names their nodes have already."""
    return tuple([item._replace(values=tuple(map(sys.intern, item.values))) for item in selector])


class HostLabels(Mapping[str, str]):
    """A node's labels: its host name, and the others."""

    __slots__ = ("host", "others")

    def __init__(self, host: str, others: Mapping[str, str]) -> None:
        self.host, self.others = host, others

    def __getitem__(self, key: str) -> str:
        return self.host if key == HOSTNAME else self.others[key]

    def __iter__(self) -> Iterator[str]:
        yield HOSTNAME
        yield from self.others

    def __len__(self) -> int:
        return len(self.others) + 1


def shared_labels(name: str, labels: Mapping[str, str]) -> Mapping[str, str]:
    others = dict(labels.items())
    if (host := others.pop(HOSTNAME, None)) is None:
        return shared(others)
    return HostLabels(name if host == name else host, shared(others))
