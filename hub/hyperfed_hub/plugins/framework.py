"""Runs the registered plugins: collects their keys for a child, and judges clusters by those.

Plugins read users' text, so one that raises must affect only that job. A filter's error becomes
the reason why the job waits. A scorer's error is logged, and costs the job only its preference.
"""

import logging
import math
from collections.abc import Hashable
from functools import cache
from typing import Any

from hyperfed.shortening import shortened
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

log = logging.getLogger(__name__)
_LONGEST_FAILURE = 200

FilterKeys = tuple[tuple[Filter[Any], Hashable], ...]
"""The filters that apply to a child, each with its key."""
ScorerKeys = tuple[tuple[Scorer[Any], Hashable], ...]
"""The scorers that apply to a child, each with its key."""


class _Failed(Filter[str]):
    """Stands in for a filter whose `key` raised. Its key is the message."""

    def key(self, child: ChildInfo) -> None:
        return None

    def check(self, key: str, cluster: ClusterInfo, catalog: Catalog) -> str:
        return key


_FAILED = _Failed()


def failure(plugin: object, error: Exception) -> str:
    sort = "filter" if isinstance(plugin, Filter) else "mutator"
    return shortened(f"the {sort} {type(plugin).__name__} failed: {error!r}", _LONGEST_FAILURE)


@cache
def _log_once(scorer: str, error: str) -> None:
    log.exception("the scorer %s failed with %s", scorer, error)


def filter_keys(child: ChildInfo, *, patient: bool) -> FilterKeys:
    """With `patient`, the filters whose rejections are temporary are left out."""
    keys: list[tuple[Filter[Any], Hashable]] = []
    for plugin in registry.FILTERS:
        try:
            key = plugin.key(child)
        except Exception as error:
            keys.append((_FAILED, failure(plugin, error)))
            continue
        if key is not None and not (patient and plugin.severity is Severity.TEMPORARY):
            keys.append((plugin, key))
    return tuple(keys)


def scorer_keys(child: ChildInfo) -> ScorerKeys:
    keys = []
    for scorer in registry.SCORERS:
        try:
            if (key := scorer.key(child)) is not None:
                keys.append((scorer, key))
        except Exception as error:
            _log_once(type(scorer).__name__, type(error).__name__)
    return tuple(keys)


def score(keys: ScorerKeys, candidate: Candidate) -> Score:
    """Joins the scorers' scores, so that each only breaks the ties of those before it."""
    total: Score = ()
    for scorer, key in keys:
        try:
            total += scorer.score(key, candidate)
        except Exception as error:
            _log_once(type(scorer).__name__, type(error).__name__)
            total += (math.inf,)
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
            try:
                if plugin.skip_after in lacks or not (
                    message := plugin.check(key, cluster, catalog)
                ):
                    continue
            except Exception as error:
                return Reason(cluster.spec.name, failure(plugin, error), never=True)
            if plugin.severity is not Severity.LACKING:
                return Reason(cluster.spec.name, message, plugin.severity is Severity.EXCLUDED)
            lacks[type(plugin)] = message
        return Reason(cluster.spec.name, "; ".join(lacks.values()), True) if lacks else None
