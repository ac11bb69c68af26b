"""The controller's members, with the indexes that spare it a walk over all of them."""

from collections.abc import Collection, Mapping
from typing import Any

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import AdmissionIndex, Learned, learned_from
from hyperfed_hub.model.changelog import Changelog
from hyperfed_hub.policy.catalog import Catalog


class ClusterIndex(dict[str, ClusterInfo]):
    """A plain mapping does wherever this is taken, as in a preview, but nothing is kept for it."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self.changelog = Changelog()
        self.catalog = catalog
        self.admissions = AdmissionIndex()
        self.caches: dict[type, Any] = {}
        """What higher layers derive from these clusters, by its class. It lives as long as they."""


def any_admissions(members: Mapping[str, ClusterInfo], namespace: str) -> bool:
    """Whether a cluster may be known to change or refuse some pod of the namespace."""
    if isinstance(members, ClusterIndex):
        return members.admissions.covers(namespace)
    return any(member.admissions for member in members.values())


def learned_about(members: Mapping[str, ClusterInfo], shapes: tuple[str, ...]) -> Learned:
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
    """At least the clusters that report a child of the workload."""
    return (
        members.changelog.reporters.get(uid, ()) if isinstance(members, ClusterIndex) else members
    )
