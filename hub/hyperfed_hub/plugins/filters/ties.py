"""Keeps a child with its target and its volume claims, and where its followers could run too."""

from collections.abc import Collection

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter, FollowerChild, Severity
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.ties import Pin


class Pinned(Filter[tuple[Pin, ...]]):
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> tuple[Pin, ...] | None:
        return child.tie.pins or None

    def only(self, key: tuple[Pin, ...]) -> Collection[str]:
        return key[0].clusters

    def check(self, key: tuple[Pin, ...], cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return next((pin.message for pin in key if cluster.spec.name not in pin.clusters), None)


class TakesFollowers(Filter[tuple[FollowerChild, ...]]):
    severity = Severity.LACKING

    def key(self, child: ChildInfo) -> tuple[FollowerChild, ...] | None:
        return child.tie.follower_children or None

    def check(
        self, key: tuple[FollowerChild, ...], cluster: ClusterInfo, catalog: Catalog
    ) -> str | None:
        why = next(filter(None, (each.obstacle(cluster) for each in key)), "")
        return why and f"can't take a workload that must run with it: {why}"
