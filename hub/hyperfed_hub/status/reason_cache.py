"""Why each cluster doesn't take a kind of child, worded anew only where something has changed."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.pod_admission import additions
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.placement.request import ChildRequest
from hyperfed_hub.plugins.filters import Reason
from hyperfed_hub.plugins.fit_errors import fit_error

_KINDS_KEPT = 64
_HAS_ROOM = "has room for "


class IdenticalChildren(NamedTuple):
    """Children that are all alike."""

    child_requests: Sequence[ChildRequest]
    splittable: bool

    def reason(self, cluster: str, capacity: FreeCapacity, ideal: FreeCapacity) -> Reason:
        child_request, count = self.child_requests[0], len(self.child_requests)
        if bar := child_request.candidates.bars.get(cluster):
            return bar
        if cluster in child_request.candidates.paused:
            return Reason(cluster, f"{child_request.candidates.policy} suspends dispatching to it")
        pod_sets = (child_request.elastic_options or child_request.options)[cluster]
        if capacity.take(pod_sets):
            copies = min(capacity.copies(pod_sets), count)
            which = f"{copies} of the {count} children" if count > 1 else child_request.name
            return Reason(cluster, _HAS_ROOM + which)
        least = pod_sets
        if self.splittable:
            least = (
                pod_sets[child_request.candidates.groups[cluster].divided_task]._replace(pods=1),
            )
        added = additions(child_request.candidates.groups[cluster].template)
        added = added and f"; its admission adds {added}"
        if ideal.take(least):
            return Reason(cluster, fit_error(capacity, pod_sets) + added)
        text = fit_error(ideal, pod_sets)
        if text != fit_error(capacity, pod_sets):
            text = f"even with no other work, {text}"
        return Reason(cluster, text + added, never=True)

    @property
    def equivalence_key(self) -> Hashable:
        """Equal for twins whose reasons differ at most in the child's name."""
        child_request = self.child_requests[0]
        divided = tuple(local.divided_task for local in child_request.candidates.locals)
        forms = tuple(child_request.forms(least=True))
        return (
            child_request.candidates.feasible,
            forms,
            len(self.child_requests),
            self.splittable and divided,
        )


class _Entry:
    def __init__(self) -> None:
        self.reasons: dict[str, Reason] = {}
        """In the order of the clusters' names."""
        self.named: set[str] = set()
        """Clusters whose reason names a child, and so holds for no other."""
        self.capacities_seen = self.rules_seen = -1


class ReasonCache:
    def __init__(self, members: ClusterIndex) -> None:
        self._members = members
        self._entries: dict[Hashable, _Entry] = {}

    def reasons(self, identical: IdenticalChildren) -> Mapping[str, Reason]:
        """For every cluster, in order. It holds until the next call for twins like these."""
        key, members, changelog = identical.equivalence_key, self._members, self._members.changelog
        case = self._entries.pop(key, None) or _Entry()
        self._entries[key] = case
        if len(self._entries) > _KINDS_KEPT:
            del self._entries[next(iter(self._entries))]
        stale = {*case.named, *changelog.rules.since(case.rules_seen)}
        stale.update(changelog.capacities.since(case.capacities_seen))
        case.capacities_seen, case.rules_seen = changelog.capacities.count, changelog.rules.count
        if EVERY in stale:
            stale.update(members)
        case.named, joined = set(), False
        for name in stale:
            if not (member := members.get(name)):
                case.reasons.pop(name, None)
                continue
            joined |= name not in case.reasons
            reason = case.reasons[name] = identical.reason(
                name, member.free_capacity(), member.ideal_capacity()
            )
            if reason.message == _HAS_ROOM + identical.child_requests[0].name:
                case.named.add(name)
        if joined:
            case.reasons = dict(sorted(case.reasons.items()))
        return case.reasons
