"""The controller's members, with the indexes that spare it a walk over all of them."""

from collections.abc import Collection, Mapping

from hyperfed_hub.cache.cluster_info import Member
from hyperfed_hub.cache.pod_admission import AdmissionIndex, Learned, learned_from
from hyperfed_hub.model.changelog import Journal
from hyperfed_hub.placement.feasibility import Grounds
from hyperfed_hub.policy.catalog import Catalog


class Members(dict[str, Member]):
    """A plain mapping does wherever this is taken, as in a preview, but nothing is kept for it."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self.journal = Journal()
        self.grounds = Grounds(catalog, self, self.journal.rules)
        self.admissions = AdmissionIndex()


def grounds_of(catalog: Catalog, members: Mapping[str, Member]) -> Grounds:
    if isinstance(members, Members) and members.grounds.catalog is catalog:
        return members.grounds
    return Grounds(catalog, members, Journal().rules)


def any_admissions(members: Mapping[str, Member], namespace: str) -> bool:
    """Whether a cluster may be known to change or refuse some pod of the namespace."""
    if isinstance(members, Members):
        return members.admissions.covers(namespace)
    return any(member.admissions for member in members.values())


def learned_about(members: Mapping[str, Member], shapes: tuple[str, ...]) -> Learned:
    if not isinstance(members, Members):
        return learned_from({name: m.admissions for name, m in members.items()}, shapes)
    index = members.admissions
    if shapes in index.learned:
        return index.learned[shapes]
    known = {name: members[name].admissions for name in index.clusters(shapes)}
    if learned := learned_from(known, shapes):
        index.learned[shapes] = learned
    return learned


def reporting(members: Mapping[str, Member], uid: str) -> Collection[str]:
    """At least the clusters that report a child of the workload."""
    return members.journal.reporters.get(uid, ()) if isinstance(members, Members) else members
