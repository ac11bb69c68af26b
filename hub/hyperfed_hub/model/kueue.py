"""Describes a member's Kueue as its admin has set it up: queues, cohorts, flavors and limits.

It holds no usage, so it changes rarely, and clusters that are set up alike share one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

import orjson

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import PodShape, Ref
from hyperfed.kueue import fixtures
from hyperfed.pods import Taint, Toleration, read_tolerations, untolerated
from hyperfed.quantity import accelerators_among, is_extended
from hyperfed.selectors import Requirement, Selector
from hyperfed.sharing.cards import GPU
from hyperfed.shortening import shortened
from hyperfed_hub.model.reports import FlavorResource, Report

_MOST_ASSIGNMENTS = 64
_SHAPES_KEPT = 1024

Holder = tuple[str, str]
"""What has quota: a ClusterQueue or a Cohort, by its kind and name."""


class Limits(NamedTuple):
    nominal: int = 0
    borrowing: int | None = None
    lending: int | None = None


class LocalQueue(NamedTuple):
    cluster_queue: str
    obstacle: str = ""
    """Why it admits nothing until an admin changes something."""
    inactive: str = ""
    """Why it admits nothing for now."""


class FlavorAssignment(NamedTuple):
    """One way in which Kueue can admit a pod set: a flavor for each resource group that it uses."""

    cluster_queue: str
    flavors: tuple[str, ...]
    shape: PodShape
    """The pod as it is once admitted, with the flavors' node labels and tolerations."""
    required: Selector
    """The node affinity that makes Kueue choose these flavors over the others."""
    costs: tuple[tuple[FlavorResource, int], ...]
    """What each pod takes of the quota."""


class _Flavor(NamedTuple):
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    tolerations: tuple[Toleration, ...]
    has_topology: bool = False


class _ResourceGroup(NamedTuple):
    resources: frozenset[str]
    flavors: tuple[str, ...]


class KueueSetup:
    def __init__(self, objects: frozenset[tuple[Ref, str, str]]) -> None:
        """`objects` has the fixtures of Kueue's kinds, each with its obstacle and its content."""
        self.trouble = ""
        """Why the hub doesn't know the queues."""
        self.local_queues: dict[str, dict[str, LocalQueue]] = {}
        """By namespace and name."""
        self.priority_classes: set[str] = set()
        self.parents: dict[Holder, Holder] = {}
        self.limits: dict[Holder, dict[FlavorResource, Limits]] = {}
        self._unmanaged: set[tuple[str, str]] = set()
        self._flavors: dict[str, _Flavor] = {}
        self._groups: dict[str, list[_ResourceGroup]] = {}
        self._inactive: dict[str, str] = {}
        self._assignments: dict[PodShape, tuple[FlavorAssignment, ...]] = {}
        # A LocalQueue is judged by its ClusterQueue, which this order reads first.
        for ref, obstacle, content in sorted(objects):
            try:
                self._add(ref, obstacle, orjson.loads(content or "{}"))
            except (AttributeError, LookupError, TypeError, ValueError):
                self.trouble = f"its agent's report of {ref.kind} {ref.name} is malformed"
        self._break_cycles()
        self._quotas: dict[tuple[Holder, FlavorResource], int] = {}
        for holder, limits in self.limits.items():
            for resource, own in limits.items():
                self._grant(holder, resource, own.nominal)

    def _add(self, ref: Ref, obstacle: str, content: Json) -> None:
        match ref.kind:
            case fixtures.INSTALLATION:
                self.trouble = self.trouble or obstacle
            case fixtures.UNMANAGED:
                self._unmanaged.add((ref.namespace, ref.name))
            case fixtures.PRIORITY_CLASS:
                self.priority_classes.add(ref.name)
            case fixtures.FLAVOR:
                taints = content.get("nodeTaints", ())
                self._flavors[ref.name] = _Flavor(
                    {key: str(value) for key, value in content.get("nodeLabels", {}).items()},
                    tuple(Taint(t["key"], t.get("value", ""), t["effect"]) for t in taints),
                    read_tolerations(content.get("tolerations")),
                    "topologyName" in content,
                )
            case fixtures.LOCAL_QUEUE:
                queue = self._local_queue(ref.name, obstacle, content)
                self.local_queues.setdefault(ref.namespace, {})[ref.name] = queue
            case _:
                self._add_quota((ref.kind, ref.name), content)

    def _local_queue(self, name: str, obstacle: str, content: Json) -> LocalQueue:
        target, own = str(content.get("clusterQueue", "")), content.get("inactive")
        if target not in self._groups:
            obstacle = f"points to the ClusterQueue {target}, which doesn't exist"
        inactive = f"its LocalQueue {name} {own}" if own else self._inactive.get(target, "")
        obstacle = obstacle and f"its LocalQueue {name} {obstacle}"
        return LocalQueue(target, obstacle, shortened(inactive))

    def _add_quota(self, holder: Holder, content: Json) -> None:
        groups = [group for group in content.get("resourceGroups", ()) if group]
        self.limits[holder] = {
            (flavor["name"], resource): Limits(
                int(given.get("nominalQuota", 0)),
                *(
                    int(given[k]) if k in given else None
                    for k in ("borrowingLimit", "lendingLimit")
                ),
            )
            for group in groups
            for flavor in group
            for resource, given in flavor["resources"].items()
        }
        if parent := content.get("parent"):
            self.parents[holder] = fixtures.COHORT, str(parent)
        if holder[0] == fixtures.CLUSTER_QUEUE:
            self._groups[holder[1]] = [
                _ResourceGroup(frozenset(group[0]["resources"]), tuple(f["name"] for f in group))
                for group in groups
            ]
            if inactive := content.get("inactive"):
                self._inactive[holder[1]] = f"its ClusterQueue {holder[1]} {inactive}"

    def _break_cycles(self) -> None:
        for holder in list(self.parents):
            seen = {holder}
            while parent := self.parents.get(holder):
                if parent in seen:
                    del self.parents[holder]
                    break
                seen.add(holder := parent)

    def _grant(self, holder: Holder | None, resource: FlavorResource, amount: int) -> None:
        while holder and amount:
            lent = self.quota(holder, resource) - self.kept(holder, resource)
            self._quotas[holder, resource] = quota = self.quota(holder, resource) + amount
            amount, holder = quota - self.kept(holder, resource) - lent, self.parents.get(holder)

    @property
    def cluster_queues(self) -> list[str]:
        return list(self._groups)

    def manages(self, namespace: str, api_kind: str) -> bool:
        return self._unmanaged.isdisjoint([(namespace, api_kind), (namespace, ""), ("", api_kind)])

    def limits_of(self, holder: Holder, resource: FlavorResource) -> Limits:
        return self.limits.get(holder, {}).get(resource) or Limits()

    def quota(self, holder: Holder, resource: FlavorResource) -> int:
        """Its own quota, plus what those below it lend."""
        return self._quotas.get((holder, resource), 0)

    def kept(self, holder: Holder, resource: FlavorResource) -> int:
        """The part of its quota that it lends to nobody."""
        lending = self.limits_of(holder, resource).lending
        return 0 if lending is None else max(self.quota(holder, resource) - lending, 0)

    def queue_of(self, shape: PodShape) -> LocalQueue:
        assert shape.local_queue
        namespace, name, _ = shape.local_queue
        found = self.local_queues.get(namespace, {}).get(name)
        return found or LocalQueue("", f"has no LocalQueue {name} in namespace {namespace}")

    def assignments(self, shape: PodShape) -> tuple[FlavorAssignment, ...]:
        """The flavors that such pods could get, whatever is in use, in Kueue's order."""
        if (known := self._assignments.get(shape)) is None:
            if len(self._assignments) > _SHAPES_KEPT:
                self._assignments.clear()
            found = () if self.obstacle(shape) else self._assign(shape)
            known = self._assignments[shape] = tuple(islice(found, _MOST_ASSIGNMENTS))
        return known

    def obstacle(self, shape: PodShape) -> str:
        """Why no flavor would do for such pods, even with all of the quota unused."""
        queue = self.queue_of(shape)
        if queue.obstacle:
            return queue.obstacle
        name, groups = queue.cluster_queue, self._groups[queue.cluster_queue]
        # Kueue's settings, which no agent reads, can have it ignore or rename other resources.
        if not any(is_extended(resource) for group in groups for resource in group.resources):
            for resource in accelerators_among(dict(shape.requests)):
                return f"its ClusterQueue {name} has no quota for {resource}"
        used, topological = self._groups_for(shape), self._needs_topology(shape)
        for group in used:
            if not (alike := self._by_topology(group, shape)):
                resource = min(group.resources & _requests(shape).keys())
                asked, which = ("a", "no") if topological else ("no", "every")
                return (
                    f"its pods ask for {asked} topology, and {which} flavor of ClusterQueue {name} "
                    f"for {resource} has a topologyName"
                )
            if not self._open_to(group, shape):
                flavors = ", ".join(alike)
                return f"its pods don't tolerate the nodeTaints of any flavor of {name}: {flavors}"
        if topological and len(used) > 1:
            return (
                f"its pods use {len(used)} resource groups of ClusterQueue {name}, "
                "and Kueue gives a topology only to pods that use one"
            )
        return ""

    def _groups_for(self, shape: PodShape) -> list[_ResourceGroup]:
        groups, asked = self._groups[self.queue_of(shape).cluster_queue], _requests(shape)
        return [group for group in groups if not group.resources.isdisjoint(asked)]

    def _needs_topology(self, shape: PodShape) -> bool:
        """All pods do in a ClusterQueue whose flavors all have one."""
        if shape.local_queue and shape.local_queue.with_topology:
            return True
        groups = self._groups[self.queue_of(shape).cluster_queue]
        return all(self._flavor(name).has_topology for group in groups for name in group.flavors)

    def _by_topology(self, group: _ResourceGroup, shape: PodShape) -> list[str]:
        """Kueue gives a flavor with a topology to the pods that need one, and only to those."""
        needed = self._needs_topology(shape)
        return [name for name in group.flavors if self._flavor(name).has_topology == needed]

    def _flavor(self, name: str) -> _Flavor:
        # A ClusterQueue that names a missing flavor is inactive, and says so.
        return self._flavors.get(name) or _Flavor({}, (), ())

    def _open_to(self, group: _ResourceGroup, shape: PodShape) -> list[str]:
        flavors = ((name, self._flavor(name)) for name in self._by_topology(group, shape))
        own = shape.rules.tolerations
        return [name for name, f in flavors if not untolerated(f.taints, own + f.tolerations)]

    def _assign(self, shape: PodShape) -> Iterator[FlavorAssignment]:
        groups, cluster_queue = self._groups_for(shape), self.queue_of(shape).cluster_queue
        choices, asked = [self._open_to(group, shape) for group in groups], _requests(shape)
        for names in product(*choices):
            rules, required, costs = shape.rules, Selector(), []
            for name, group, others in zip(names, groups, choices, strict=True):
                own = self._selector(name, others[: others.index(name)])
                tolerations = rules.tolerations + self._flavor(name).tolerations
                rules = replace(rules, selector=rules.selector + own, tolerations=tolerations)
                required += own if len(others) > 1 else ()
                costs += [((name, r), n) for r, n in asked.items() if r in group.resources]
            admitted = shape._replace(rules=rules, local_queue=None)
            yield FlavorAssignment(cluster_queue, names, admitted, required, tuple(costs))

    def _selector(self, name: str, earlier: list[str]) -> Selector:
        """The flavor's labels, and what rules out the flavors that Kueue would try before it.

        Kueue compares a flavor with a pod's affinity only on the keys of that flavor's labels.
        """
        labels = self._flavor(name).labels
        selector = selectors.from_labels(labels)
        for other in (self._flavor(each).labels for each in earlier):
            keys = sorted(other.keys() - labels.keys())
            if keys and all(labels.get(key, value) == value for key, value in other.items()):
                selector += (Requirement(keys[0], "NotIn", (other[keys[0]],)),)
        return selector


def _requests(shape: PodShape) -> dict[str, int]:
    """A pod's requests as Kueue reads them. Those for parts of a card aren't fitted on nodes."""
    return dict(shape.requests) | {name: n for name, n in shape.surcharge if name != GPU}


_shared = lru_cache(maxsize=256)(KueueSetup)


def changes_setup(report: Report) -> bool:
    return report.full or any(ref.kind in fixtures.KINDS for ref in report.fixtures)


def setup_of(obstacles: Mapping[Ref, str], contents: Mapping[Ref, str]) -> KueueSetup | None:
    """Read a cluster's fixtures. None means that it doesn't run Kueue."""
    own = [ref for ref in obstacles if ref.kind in fixtures.KINDS]
    if not any(ref.kind == fixtures.INSTALLATION for ref in own):
        return None
    return _shared(frozenset((ref, obstacles[ref], contents.get(ref, "")) for ref in own))
