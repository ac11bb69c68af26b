"""Which waiting work could use a cluster's room, found without asking all of it."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed.quantity import is_extended
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.placement.feasibility import FeasibleSet
from hyperfed_hub.placement.request import GangRequest

T = TypeVar("T")


class MinimumRequest(NamedTuple):
    """The least that a demand could put in a cluster."""

    feasible: FeasibleSet
    pod_sets: tuple[PodSet, ...]


class QueueingHint(NamedTuple):
    minimums: frozenset[MinimumRequest]
    queues: frozenset[str]
    alike: bool
    """All its pods are, so a room is of more use only if it holds more of them."""
    fixed_cost: bool
    """Wherever it goes, it is charged the demand's `least`."""

    @classmethod
    def of(cls, request: GangRequest) -> "QueueingHint":
        minimums = {
            MinimumRequest(child_request.candidates.feasible, tuple(s for s in form if s.pods))
            for child_request in request.child_requests
            for form in child_request.forms(least=True)
        }
        minimums.update(
            MinimumRequest(group.whole.candidates.feasible, (pod_set._replace(pods=1),))
            for group in request.open_groups
            for form in group.whole.forms()
            for pod_set in form
        )
        child_requests = request.all_children
        queues = {child_request.template.queue for child_request in child_requests}
        queues.update(
            local.template.queue
            for child_request in child_requests
            for local in child_request.candidates.locals
        )
        # A policy's layout may gain from any change, even from less room.
        laid_out = any(child_request.candidates.policy for child_request in child_requests)
        alike = (
            len({s.shape for minimum in minimums for s in minimum.pod_sets}) == 1 and not laid_out
        )
        varies = any(
            any(child_request.candidates.feasible.variation) for child_request in child_requests
        )
        fixed = request.need == len(child_requests) and not (
            request.open_groups or request.growth or varies
        )
        return cls(frozenset(minimums), frozenset(queues), alike, fixed)

    @property
    def feasible_sets(self) -> set[FeasibleSet]:
        return {minimum.feasible for minimum in self.minimums}

    def could_use(self, cluster: str, capacity: FreeCapacity) -> bool:
        return any(
            cluster in feasible.current().usable and capacity.copies(pod_sets)
            for feasible, pod_sets in self.minimums
        )


class _Cue(NamedTuple):
    """Without room for these pods, a cluster is of no use to a bite."""

    shape: PodShape | None
    pods: int
    alike: bool

    def given_by(self, capacity: FreeCapacity, before: FreeCapacity | None) -> bool:
        if self.shape is None:
            return True
        slots = capacity.slots(self.shape)
        return slots >= self.pods and not (
            self.alike and before and before.slots(self.shape) >= slots
        )


def _cues(hint: QueueingHint) -> Iterator[tuple[str, _Cue]]:
    for feasible, pod_sets in hint.minimums:
        rarest = max(pod_sets, key=_rarity, default=None)
        cue = _Cue(rarest.shape, rarest.pods, hint.alike) if rarest else _Cue(None, 0, False)
        for cluster in feasible.terms.cluster_names or (EVERY,):
            yield cluster, cue


def _rarity(pod_set: PodSet) -> tuple[bool, int]:
    return any(is_extended(resource) for resource, _ in pod_set.shape.requests), pod_set.pods


class Watch(Generic[T]):
    def __init__(self, capacity_of: Callable[[ClusterInfo], FreeCapacity]) -> None:
        self._capacity_of = capacity_of
        self._hints: dict[T, QueueingHint] = {}
        self._cued: dict[str, dict[_Cue, dict[T, None]]] = {}
        self._seen: dict[str, FreeCapacity] = {}
        """No watcher has failed on less room than this."""

    def add(self, watcher: T, hint: QueueingHint) -> None:
        self._hints[watcher] = hint
        for cluster, cue in _cues(hint):
            self._cued.setdefault(cluster, {}).setdefault(cue, {})[watcher] = None

    def discard(self, watcher: T) -> None:
        hint = self._hints.pop(watcher, None)
        for cluster, cue in set(_cues(hint)) if hint else ():
            cued = self._cued[cluster]
            del cued[cue][watcher]
            if not cued[cue]:
                del cued[cue]
            if not cued:
                del self._cued[cluster]

    def forget(self, cluster: str) -> None:
        self._seen.pop(cluster, None)

    def look(self, member: ClusterInfo) -> None:
        self._seen[member.spec.name] = self._capacity_of(member)

    def served_by(self, member: ClusterInfo) -> list[T]:
        """The watchers to which the cluster may offer more than when this was last asked."""
        name = member.spec.name
        before = self._seen.pop(name, None)
        if name not in self._cued and EVERY not in self._cued:
            return []
        capacity = self._seen[name] = self._capacity_of(member)
        if before and capacity.equals(before):
            return []
        cued = {
            watcher: None
            for cluster in (name, EVERY)
            for cue, watchers in self._cued.get(cluster, {}).items()
            if cue.given_by(capacity, before)
            for watcher in watchers
        }
        return [watcher for watcher in cued if self._hints[watcher].could_use(name, capacity)]
