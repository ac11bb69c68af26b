"""Which waiting work could use a cluster's room, found without asking all of it."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed.quantity import is_extended
from hyperfed_hub.cache.cluster_info import Member
from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.placement.feasibility import Ground
from hyperfed_hub.placement.request import Demand

T = TypeVar("T")


class Bite(NamedTuple):
    """The least that a demand could put in a cluster."""

    ground: Ground
    pod_sets: tuple[PodSet, ...]


class Appetite(NamedTuple):
    bites: frozenset[Bite]
    queues: frozenset[str]
    alike: bool
    """All its pods are, so a room is of more use only if it holds more of them."""
    fixed_cost: bool
    """Wherever it goes, it is charged the demand's `least`."""

    @classmethod
    def of(cls, demand: Demand) -> "Appetite":
        bites = {
            Bite(want.sites.ground, tuple(s for s in form if s.pods))
            for want in demand.wants
            for form in want.forms(least=True)
        }
        bites.update(
            Bite(group.whole.sites.ground, (pod_set._replace(pods=1),))
            for group in demand.open_groups
            for form in group.whole.forms()
            for pod_set in form
        )
        wants = demand.wholes
        queues = {want.template.queue for want in wants}
        queues.update(local.template.queue for want in wants for local in want.sites.locals)
        # A policy's layout may gain from any change, even from less room.
        laid_out = any(want.sites.policy for want in wants)
        alike = len({s.shape for bite in bites for s in bite.pod_sets}) == 1 and not laid_out
        varies = any(any(want.sites.ground.variation) for want in wants)
        fixed = demand.need == len(wants) and not (demand.open_groups or demand.growth or varies)
        return cls(frozenset(bites), frozenset(queues), alike, fixed)

    @property
    def grounds(self) -> set[Ground]:
        return {bite.ground for bite in self.bites}

    def could_use(self, cluster: str, room: Room) -> bool:
        return any(
            cluster in ground.current().usable and room.copies(pod_sets)
            for ground, pod_sets in self.bites
        )


class _Cue(NamedTuple):
    """Without room for these pods, a cluster is of no use to a bite."""

    shape: PodShape | None
    pods: int
    alike: bool

    def given_by(self, room: Room, before: Room | None) -> bool:
        if self.shape is None:
            return True
        slots = room.slots(self.shape)
        return slots >= self.pods and not (
            self.alike and before and before.slots(self.shape) >= slots
        )


def _cues(appetite: Appetite) -> Iterator[tuple[str, _Cue]]:
    for ground, pod_sets in appetite.bites:
        rarest = max(pod_sets, key=_rarity, default=None)
        cue = _Cue(rarest.shape, rarest.pods, appetite.alike) if rarest else _Cue(None, 0, False)
        for cluster in ground.terms.cluster_names or (EVERY,):
            yield cluster, cue


def _rarity(pod_set: PodSet) -> tuple[bool, int]:
    return any(is_extended(resource) for resource, _ in pod_set.shape.requests), pod_set.pods


class Watch(Generic[T]):
    def __init__(self, room_of: Callable[[Member], Room]) -> None:
        self._room_of = room_of
        self._appetites: dict[T, Appetite] = {}
        self._cued: dict[str, dict[_Cue, dict[T, None]]] = {}
        self._seen: dict[str, Room] = {}
        """No watcher has failed on less room than this."""

    def add(self, watcher: T, appetite: Appetite) -> None:
        self._appetites[watcher] = appetite
        for cluster, cue in _cues(appetite):
            self._cued.setdefault(cluster, {}).setdefault(cue, {})[watcher] = None

    def discard(self, watcher: T) -> None:
        appetite = self._appetites.pop(watcher, None)
        for cluster, cue in set(_cues(appetite)) if appetite else ():
            cued = self._cued[cluster]
            del cued[cue][watcher]
            if not cued[cue]:
                del cued[cue]
            if not cued:
                del self._cued[cluster]

    def forget(self, cluster: str) -> None:
        self._seen.pop(cluster, None)

    def look(self, member: Member) -> None:
        self._seen[member.spec.name] = self._room_of(member)

    def served_by(self, member: Member) -> list[T]:
        """The watchers to which the cluster may offer more than when this was last asked."""
        name = member.spec.name
        before = self._seen.pop(name, None)
        if name not in self._cued and EVERY not in self._cued:
            return []
        room = self._seen[name] = self._room_of(member)
        if before and room.equals(before):
            return []
        cued = {
            watcher: None
            for cluster in (name, EVERY)
            for cue, watchers in self._cued.get(cluster, {}).items()
            if cue.given_by(room, before)
            for watcher in watchers
        }
        return [watcher for watcher in cued if self._appetites[watcher].could_use(name, room)]
