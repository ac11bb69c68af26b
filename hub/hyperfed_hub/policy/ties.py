"""Tracks what ties a workload to a cluster: another workload, or a volume claim of the hub.

A workload with `same-cluster-as` is a *follower* of its *target*. The target is placed first, where
its followers could run too, and they go wherever it goes. In a cycle the oldest follows nobody.
A claim's *home* is the cluster to which the jobs that name it must go.
"""

import copy
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed.kinds.volumes import CLAIM_KIND
from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.records import Placement, Stage

MOST_TIED = 32
"""The followers that a target's placement looks at, and the longest cycle that is recognised."""


class Home(NamedTuple):
    cluster: str
    firm: bool = False
    """The copy there may hold data. Otherwise the jobs that are placed there are still starting."""


class Pin(NamedTuple):
    """The only clusters that a child may use, and what the others say."""

    clusters: tuple[str, ...]
    message: str


def claims_in(template: Template) -> list[Ref]:
    return [ref for ref in template.references if ref.kind == CLAIM_KIND]


def _uses(placement: Placement | None) -> set[tuple[Ref, str]]:
    """Each claim that a placed or ended child names, with that child's cluster."""
    children = placement.children.values() if placement else ()
    places = {(child.template, child.cluster) for child in children if child.placed or child.end}
    return {(ref, cluster) for template, cluster in places for ref in claims_in(template)}


class _Sets(dict[Hashable, dict[str, None]]):
    """Maps each key to an ordered set of names, and keeps no empty one."""

    def add(self, key: Hashable, name: str) -> None:
        self.setdefault(key, {})[name] = None

    def discard(self, key: Hashable, name: str) -> None:
        self.get(key, {}).pop(name, None)
        if not self.get(key, True):
            del self[key]

    def __copy__(self) -> "_Sets":
        return _Sets({key: dict(names) for key, names in self.items()})


class Ties:
    """Methods that note a change return the UIDs of the workloads and claims that it concerns."""

    def __init__(self) -> None:
        self.workloads: dict[str, Workload] = {}
        self.placements: dict[str, Placement] = {}
        self.homes: dict[Ref, Home] = {}
        self.leading_stages: Collection[Stage] = (Stage.CREATED, Stage.ENDED)
        """The stages in which a target's child draws its followers to its cluster."""
        self._named: dict[tuple[str, str], tuple[str, ...]] = {}
        self._followers = _Sets()
        """By the namespace and name of their target."""
        self._users, self._used_in = _Sets(), _Sets()
        """The workloads by claim and cluster, and those clusters by claim."""

    def __copy__(self) -> "Ties":
        other = Ties()
        vars(other).update({name: copy.copy(table) for name, table in vars(self).items()})
        return other

    def set_workload(self, uid: str, new: Workload | None) -> list[str]:
        concerned = []
        if old := self.workloads.get(uid):
            concerned += self._neighbours(old)
            del self.workloads[uid]
            name = old.namespace, old.name
            if others := tuple(each for each in self._named.pop(name) if each != uid):
                self._named[name] = others
            if target := old.options.same_cluster_as:
                self._followers.discard((old.namespace, target.name), uid)
        if new:
            self.workloads[uid], name = new, (new.namespace, new.name)
            self._named[name] = (*self._named.get(name, ()), uid)
            if target := new.options.same_cluster_as:
                self._followers.add((new.namespace, target.name), uid)
            concerned += self._neighbours(new)
        return concerned

    def set_placement(self, uid: str, new: Placement | None) -> tuple[list[str], list[Ref]]:
        """Also returns the claims that this gives a new home."""
        old = self.placements.pop(uid, None)
        if new:
            self.placements[uid] = new
        before, after, moved = _uses(old), _uses(new), []
        for ref, cluster in before - after:
            self._users.discard((ref, cluster), uid)
            if (ref, cluster) not in self._users:
                self._used_in.discard(ref, cluster)
            if ref not in self._used_in and not self.homes.get(ref, Home("", True)).firm:
                del self.homes[ref]
                moved.append(ref)
        for ref, cluster in sorted(after - before):
            self._users.add((ref, cluster), uid)
            self._used_in.add(ref, cluster)
            home = self.homes.get(ref)
            if not (home and (home.firm or home.cluster == cluster)):
                self.homes[ref] = Home(cluster)
                moved.append(ref)
        workload = self.workloads.get(uid) if self._followers else None
        changed = workload and self._standing(old) != self._standing(new)
        return self._neighbours(workload) if workload and changed else [], moved

    def _standing(self, placement: Placement | None) -> tuple[tuple[str, ...], bool]:
        """Where the workload is or has ended, and whether it is finished."""
        children = placement.children.values() if placement else ()
        clusters = {child.cluster for child in children if child.stage in self.leading_stages}
        return tuple(sorted(clusters)), bool(placement and placement.outcome)

    def _neighbours(self, workload: Workload) -> list[str]:
        if not self._followers:
            return []
        followers = self._followers.get((workload.namespace, workload.name), ())
        return [*followers, *self.targets_of(workload.uid)]

    def _named_by(self, workload: Workload) -> Workload | None:
        if not (target := workload.options.same_cluster_as):
            return None
        uids = self._named.get((workload.namespace, target.name), ())
        namesakes = {self.workloads[uid].kind.key: self.workloads[uid] for uid in uids}
        return next((namesakes[key] for key in target.kinds if key in namesakes), None)

    def _chain(self, workload: Workload) -> Iterator[Workload]:
        """Yields its target, that one's target and so on, and stops where that comes back to it."""
        link: Workload | None = workload
        for _ in range(MOST_TIED):
            if not (link := link and self._named_by(link)) or link.uid == workload.uid:
                return
            yield link

    def targets_of(self, uid: str) -> list[str]:
        """The UIDs of its target, of that one's and so on."""
        workload = self.workloads.get(uid)
        return [each.uid for each in self._chain(workload)] if workload else []

    def target_of(self, workload: Workload) -> Workload | None:
        chain = list(self._chain(workload))
        closing = self._named_by(chain[-1]) if chain else None
        if closing and closing.uid == workload.uid:
            oldest = min((workload, *chain), key=lambda each: (each.created, each.uid))
            return None if oldest is workload else chain[0]
        return chain[0] if chain else None

    def followers_of(self, workload: Workload) -> tuple[Workload, ...]:
        """Its unfinished followers and theirs, the nearest first."""
        if (workload.namespace, workload.name) not in self._followers:
            return ()
        return tuple(islice(self._descendants(workload), MOST_TIED))

    def _descendants(self, workload: Workload) -> Iterator[Workload]:
        pending = deque([workload])
        while pending:
            leader = pending.popleft()
            for uid in self._followers.get((leader.namespace, leader.name), ()):
                follower, placement = self.workloads[uid], self.placements.get(uid)
                if follower.options.suspend or (placement and placement.outcome):
                    continue
                if (target := self.target_of(follower)) and target.uid == leader.uid:
                    pending.append(follower)
                    yield follower

    def clusters_of(self, workload: Workload) -> tuple[str, ...]:
        return self._standing(self.placements.get(workload.uid))[0]

    def target_pin(self, workload: Workload) -> Pin | None:
        """Where its target is. Without clusters, the message says what it waits for."""
        if not (named := workload.options.same_cluster_as):
            return None
        if not self._named_by(workload):
            missing = f"waits for {named}, which doesn't exist in namespace {workload.namespace}"
            return None if named.optional else Pin((), missing)
        if not (target := self.target_of(workload)):
            return None
        clusters, finished = self._standing(self.placements.get(target.uid))
        if clusters:
            return Pin(clusters, f"it must run with {named}, which is in {', '.join(clusters)}")
        why = "has ended without running" if finished else "has no cluster yet"
        return Pin((), f"waits for {named}, which {why}")

    def awaited(self, workload: Workload, placement: Placement) -> str:
        """Why nothing of it can be placed before its target is."""
        pin = self.target_pin(workload)
        if not pin or pin.clusters or any(child.placed for child in placement.children.values()):
            return ""
        return pin.message

    def claim_pin(self, workload: Workload, ref: Ref) -> Pin | None:
        if not (home := self.homes.get(ref)):
            return None
        where = f"its {ref.kind} {ref.name} is in {home.cluster}"
        if home.firm:
            return Pin((home.cluster,), f"{where}; delete it there to start afresh")
        # A job that doesn't start may move on, and the claim with it.
        placed = workload.uid in self.users(ref, home.cluster)
        return None if placed else Pin((home.cluster,), where)

    def used_in(self, ref: Ref) -> Collection[str]:
        """The clusters in which a child that names the claim is placed or has ended."""
        return self._used_in.get(ref, ())

    def users(self, ref: Ref, cluster: str) -> Collection[str]:
        return self._users.get((ref, cluster), ())
