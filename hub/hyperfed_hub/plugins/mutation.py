"""Runs the registered mutators, which turn a child's template into the one that a cluster gets."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from hyperfed.kinds.workload import Group
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins import registry
from hyperfed_hub.plugins.framework import failure
from hyperfed_hub.plugins.interface import MutationError, Mutator
from hyperfed_hub.plugins.mutators.shared_gpus import USE_SHARED_GPUS
from hyperfed_hub.plugins.shared_gpus.demand import WHOLE_GPUS
from hyperfed_hub.policy.catalog import Catalog


class Lookup(NamedTuple):
    """What a mutator has to read from each cluster."""

    mutator: Mutator[Any, Any]
    key: Hashable

    def at(self, cluster: ClusterInfo, catalog: Catalog) -> Hashable:
        try:
            value: Hashable = self.mutator.read(self.key, cluster, catalog)
        except Exception as error:
            return _Unreadable(failure(self.mutator, error))
        return value


FOR_WHOLE_GPUS = Lookup(USE_SHARED_GPUS, (WHOLE_GPUS,))
"""Nearly every job has this one. It changes no charge, and nothing where no GPU is shared."""


class _Unreadable(NamedTuple):
    message: str


class Mutated(NamedTuple):
    group: Group
    """After the mutators that could run."""
    error: str = ""
    """Why the cluster can't take it."""
    unread: Lookup | None = None
    """What the next mutator needs. Its key can depend on what the earlier ones wrote."""


def mutated(group: Group, values: Mapping[Lookup, Hashable]) -> Mutated:
    for mutator in registry.MUTATORS:
        try:
            if (key := mutator.key(group.template)) is None:
                continue
            if (lookup := Lookup(mutator, key)) not in values:
                return Mutated(group, unread=lookup)
            if isinstance(value := values[lookup], _Unreadable):
                return Mutated(group, value.message)
            group = _mutated(group, mutator, value)
        except MutationError as error:
            return Mutated(group, str(error))
        except Exception as error:
            return Mutated(group, failure(mutator, error))
    return Mutated(group)


def mutated_at(group: Group, cluster: ClusterInfo, catalog: Catalog) -> Mutated:
    values: dict[Lookup, Hashable] = {}
    while lookup := (result := mutated(group, values)).unread:
        values[lookup] = lookup.at(cluster, catalog)
    return result


@lru_cache(maxsize=1024)
def _mutated(group: Group, mutator: Mutator[Any, Any], value: Hashable) -> Group:
    template = mutator.mutate(group.template, value)
    return group if template is group.template else replace(group, template=template, _variants={})
