"""Runs the registered plugins: collects their keys for a child, and judges clusters by those."""

from collections.abc import Hashable
from typing import Any

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.interface import (
    Candidate,
    ChildInfo,
    Filter,
    Reason,
    Score,
    Scorer,
    Severity,
)
from hyperfed_hub.policy.catalog import Catalog

FilterKeys = tuple[tuple[Filter[Any], Hashable], ...]
"""The filters that apply to a child, each with its key."""
ScorerKeys = tuple[tuple[Scorer[Any], Hashable], ...]
"""The scorers that apply to a child, each with its key."""


def filter_keys(child: ChildInfo, *, patient: bool) -> FilterKeys:
    """With `patient`, the filters whose rejections are temporary are left out."""
    return tuple(
        [
            (plugin, key)
            for plugin in registry.FILTERS
            if (key := plugin.key(child)) is not None
            and not (patient and plugin.severity is Severity.TEMPORARY)
        ]
    )


def scorer_keys(child: ChildInfo) -> ScorerKeys:
    return tuple([(s, key) for s in registry.SCORERS if (key := s.key(child)) is not None])


def score(keys: ScorerKeys, candidate: Candidate) -> Score:
    """Joins the scorers' scores, so that each only breaks the ties of those before it."""
    total: Score = ()
    for scorer, key in keys:
        total += scorer.score(key, candidate)
    return total


class FilterChain:
    """The filters that apply to a child, ready to be run on one cluster after another."""

    __slots__ = ("_checks", "only", "retry_on")

    def __init__(self, keys: FilterKeys) -> None:
        self._checks = sorted(keys, key=lambda pair: pair[0].severity)
        self.retry_on = frozenset[EventKind]().union(*(plugin.retry_on for plugin, _ in keys))
        named = (names for plugin, key in keys if (names := plugin.only(key)) is not None)
        self.only = min(named, key=len, default=None)
        """No other cluster can pass. None if any might."""

    def rejection(self, cluster: ClusterInfo, catalog: Catalog) -> Reason | None:
        lacks: dict[type | None, str] = {}
        for plugin, key in self._checks:
            if lacks and plugin.severity is not Severity.LACKING:
                break
            if plugin.skip_after in lacks or not (message := plugin.check(key, cluster, catalog)):
                continue
            if plugin.severity is not Severity.LACKING:
                return Reason(cluster.spec.name, message, plugin.severity is Severity.EXCLUDED)
            lacks[type(plugin)] = message
        return Reason(cluster.spec.name, "; ".join(lacks.values()), True) if lacks else None
