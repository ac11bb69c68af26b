"""Holds the member clusters by name, with indexes that save looking at every one of them."""

from collections.abc import Collection, Mapping
from typing import Any

from hyperfed.sharing.units import shares_gpus
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import AdmissionIndex, Learned, learned_from
from hyperfed_hub.model.changelog import Changelog
from hyperfed_hub.policy.catalog import Catalog


class ClusterIndex(dict[str, ClusterInfo]):
    """Functions that take this also accept a plain mapping, but then they cache nothing."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self.changelog = Changelog()
        self.catalog = catalog
        self.admissions = AdmissionIndex()
        self.sharing: set[str] = set()
        """The clusters for which `has_shared_gpus` holds."""
        self.caches: dict[type, Any] = {}
        """Caches that higher layers build from these clusters, by the cache's class."""


def any_admissions(members: Mapping[str, ClusterInfo], namespace: str) -> bool:
    """Whether a cluster may be known to change or refuse some pod of the namespace."""
    if isinstance(members, ClusterIndex):
        return members.admissions.covers(namespace)
    return any(member.admissions for member in members.values())


def has_shared_gpus(member: ClusterInfo) -> bool:
    """Whether any of its nodes, or of those that an autoscaler may add, hands out parts of GPUs."""
    pools = (pool.sample for pool in member.spec.pools)
    return bool(member.shared_gpus.nodes) or any(
        shares_gpus(n.labels, n.allocatable) for n in pools
    )


def any_shared_gpus(members: Mapping[str, ClusterInfo]) -> bool:
    if isinstance(members, ClusterIndex):
        return bool(members.sharing)
    return any(map(has_shared_gpus, members.values()))


def learned_about(members: Mapping[str, ClusterInfo], shapes: tuple[str, ...]) -> Learned:
    """What each cluster's admission is known to do to pods of these shapes."""
    if not isinstance(members, ClusterIndex):
        return learned_from({name: m.admissions for name, m in members.items()}, shapes)
    index = members.admissions
    if shapes in index.learned:
        return index.learned[shapes]
    known = {name: members[name].admissions for name in index.clusters(shapes)}
    if learned := learned_from(known, shapes):
        index.learned[shapes] = learned
    return learned


def reporting(members: Mapping[str, ClusterInfo], uid: str) -> Collection[str]:
    """The clusters that report a child of the workload, and perhaps others."""
    return (
        members.changelog.reporters.get(uid, ()) if isinstance(members, ClusterIndex) else members
    )
