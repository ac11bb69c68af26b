"""Why each cluster doesn't take a kind of child, worded anew only where something has changed."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hyperfed_hub.cache.cluster_index import Members
from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.cache.pod_admission import additions
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.placement.request import Want
from hyperfed_hub.plugins.filters import Reason
from hyperfed_hub.plugins.fit_errors import misfit

_KINDS_KEPT = 64
_HAS_ROOM = "has room for "


class Twins(NamedTuple):
    """Children that are all alike."""

    wants: Sequence[Want]
    splittable: bool

    def reason(self, cluster: str, room: Room, ideal: Room) -> Reason:
        want, count = self.wants[0], len(self.wants)
        if bar := want.sites.bars.get(cluster):
            return bar
        if cluster in want.sites.paused:
            return Reason(cluster, f"{want.sites.policy} suspends dispatching to it")
        pod_sets = (want.elastic_options or want.options)[cluster]
        if room.take(pod_sets):
            copies = min(room.copies(pod_sets), count)
            which = f"{copies} of the {count} children" if count > 1 else want.name
            return Reason(cluster, _HAS_ROOM + which)
        least = pod_sets
        if self.splittable:
            least = (pod_sets[want.sites.groups[cluster].divided_task]._replace(pods=1),)
        added = additions(want.sites.groups[cluster].template)
        added = added and f"; its admission adds {added}"
        if ideal.take(least):
            return Reason(cluster, misfit(room, pod_sets) + added)
        text = misfit(ideal, pod_sets)
        if text != misfit(room, pod_sets):
            text = f"even with no other work, {text}"
        return Reason(cluster, text + added, never=True)

    @property
    def likeness(self) -> Hashable:
        """Equal for twins whose reasons differ at most in the child's name."""
        want = self.wants[0]
        divided = tuple(local.divided_task for local in want.sites.locals)
        forms = tuple(want.forms(least=True))
        return want.sites.ground, forms, len(self.wants), self.splittable and divided


class _Case:
    def __init__(self) -> None:
        self.reasons: dict[str, Reason] = {}
        """In the order of the clusters' names."""
        self.named: set[str] = set()
        """Clusters whose reason names a child, and so holds for no other."""
        self.rooms_seen = self.rules_seen = -1


class Casebook:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._cases: dict[Hashable, _Case] = {}

    def reasons(self, twins: Twins) -> Mapping[str, Reason]:
        """For every cluster, in order. It holds until the next call for twins like these."""
        key, members, journal = twins.likeness, self._members, self._members.journal
        case = self._cases.pop(key, None) or _Case()
        self._cases[key] = case
        if len(self._cases) > _KINDS_KEPT:
            del self._cases[next(iter(self._cases))]
        stale = {*case.named, *journal.rules.since(case.rules_seen)}
        stale.update(journal.rooms.since(case.rooms_seen))
        case.rooms_seen, case.rules_seen = journal.rooms.count, journal.rules.count
        if EVERY in stale:
            stale.update(members)
        case.named, joined = set(), False
        for name in stale:
            if not (member := members.get(name)):
                case.reasons.pop(name, None)
                continue
            joined |= name not in case.reasons
            reason = case.reasons[name] = twins.reason(name, member.room(), member.ideal_room())
            if reason.message == _HAS_ROOM + twins.wants[0].name:
                case.named.add(name)
        if joined:
            case.reasons = dict(sorted(case.reasons.items()))
        return case.reasons
