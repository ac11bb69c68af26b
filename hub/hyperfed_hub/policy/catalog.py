"""All that the hub holds besides workloads: clusters, policies, queues and dependencies."""

import copy
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.workload import Group, Workload
from hyperfed.pods import amounts
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.policy.overrides import Override, OverrideError, Rule, apply_rules, rules_for
from hyperfed_hub.policy.propagation import Policy, Subject, affinity_miss, best_policy
from hyperfed_hub.policy.unaccepted import Unaccepted

T = TypeVar("T")
POLICY_KINDS = (registry.PROPAGATION_POLICY.name, registry.CLUSTER_PROPAGATION_POLICY.name)
OVERRIDE_KINDS = (registry.OVERRIDE_POLICY.name, registry.CLUSTER_OVERRIDE_POLICY.name)


class Queue(NamedTuple):
    capability: Mapping[str, int] = {}
    weight: int = 1
    priority: int = 0


class Priority(NamedTuple):
    value: int = 0
    preempts: bool = True


def ref_of(obj: Json) -> Ref:
    return Ref(obj["kind"], obj["metadata"].get("namespace", ""), obj["metadata"]["name"])


class Catalog:
    def __init__(self) -> None:
        self.clusters: dict[str, ClusterSpec] = {}
        self.dependencies: dict[Ref, Json] = {}
        self.queues: dict[str, Queue] = {}
        self.priorities: dict[str, Priority] = {}
        self.strays: dict[tuple[str, AttemptId], Ref] = {}
        """Jobs in members, by cluster and id, of workloads that the hub has no record of."""
        self.unaccepted: dict[str, Unaccepted] = {}
        self._policies: dict[Ref, Policy] = {}
        self._overrides: dict[Ref, Override] = {}

    def copy(self) -> "Catalog":
        twin = copy.copy(self)
        vars(twin).update({name: dict(table) for name, table in vars(self).items()})
        return twin

    @classmethod
    def holding(cls, dependencies: dict[Ref, Json]) -> "Catalog":
        catalog = cls()
        catalog.dependencies = dependencies
        return catalog

    def put(self, obj: Json) -> None:
        ref = ref_of(obj)
        self.remove(ref)
        if ref.kind == registry.CLUSTER.name:
            self.clusters[ref.name] = ClusterSpec.of(obj)
        elif ref.kind in POLICY_KINDS:
            self._policies[ref] = Policy.of(obj)
        elif ref.kind in OVERRIDE_KINDS:
            self._overrides[ref] = Override.of(obj)
        else:
            self.dependencies[ref] = obj
        if ref.kind == registry.QUEUE.name:
            spec = obj.get("spec", {})
            self.queues[ref.name] = Queue(
                amounts(spec.get("capability")), spec.get("weight") or 1, spec.get("priority", 0)
            )
        elif ref.kind == registry.PRIORITY_CLASS.name:
            priority = Priority(obj.get("value", 0), obj.get("preemptionPolicy") != "Never")
            self.priorities[ref.name] = priority
            self._elect_default()

    def remove(self, ref: Ref) -> None:
        for table in (self._policies, self._overrides, self.dependencies):
            table.pop(ref, None)
        if ref.kind == registry.CLUSTER.name:
            self.clusters.pop(ref.name, None)
        elif ref.kind == registry.QUEUE.name:
            self.queues.pop(ref.name, None)
        elif ref.kind == registry.PRIORITY_CLASS.name:
            self.priorities.pop(ref.name, None)
            self._elect_default()

    def _elect_default(self) -> None:
        """The nameless class. Of several global defaults, Kubernetes takes the lowest."""
        self.priorities.pop("", None)
        defaults = [
            priority
            for name, priority in self.priorities.items()
            if self.dependencies[Ref(registry.PRIORITY_CLASS.name, "", name)].get("globalDefault")
        ]
        if defaults:
            self.priorities[""] = min(defaults)

    def priority(self, workload: Workload) -> Priority:
        classes = {group.template.priority_class for group in workload.groups.values()}
        return max(self.priorities.get(name, Priority()) for name in classes)

    def travelling(self, refs: Iterable[Ref]) -> list[Ref]:
        """Those of `refs` that the hub holds, with what they in turn name."""
        found: dict[Ref, None] = {}
        pending = list(refs)
        while pending:
            ref = pending.pop()
            if ref not in found and (obj := self.dependencies.get(ref)):
                found[ref] = None
                secrets = obj.get("imagePullSecrets", ())
                pending += [Ref("Secret", ref.namespace, item.get("name", "")) for item in secrets]
        return list(reversed(found))

    def namesake(self, workload: Workload, placement: Placement) -> str:
        """A stray that is named like a child of a workload yet to start: most likely its own."""
        for (cluster, _), ref in self.strays.items() if not placement.children else ():
            stem, _, index = ref.name.rpartition("-")
            for group in workload.groups.values() if ref.namespace == workload.namespace else ():
                prefix = ref.name if group.plain else index.isdigit() and stem
                if (group.template.kind.name, group.prefix) == (ref.kind, prefix):
                    return (
                        f"{cluster} has a {ref.name} that a hub created, and this one doesn't know"
                    )
        return ""

    def awaited(self, workload: Workload, placement: Placement) -> Unaccepted | None:
        """What keeps the workload from being placed until the hub accepts it."""
        return next((u for u in self.unaccepted.values() if u.blocks(workload, placement)), None)

    def has_override(self, namespace: str, name: str) -> bool:
        return any(o.name == name for o in _visible(self._overrides, namespace))

    def policy_for(self, workload: Workload, group: Group, index: int) -> Policy | None:
        visible = _visible(self._policies, workload.namespace)
        return best_policy(visible, _subjects(workload, group, index)) if visible else None

    def rules_for(self, workload: Workload, group: Group, index: int) -> tuple[Rule, ...]:
        visible = _visible(self._overrides, workload.namespace)
        return rules_for(visible, _subjects(workload, group, index)) if visible else ()

    def localised(self, workload: Workload, group: Group, index: int, cluster: str) -> Group:
        """The group as a cluster gets it. Raises OverrideError."""
        spec = self.clusters.get(cluster) or ClusterSpec(cluster)
        return overridden(workload, group, self.rules_for(workload, group, index), spec)


def overridden(
    workload: Workload, group: Group, rules: tuple[Rule, ...], cluster: ClusterSpec
) -> Group:
    return with_rules(workload, group, targeting(rules, cluster))


def targeting(rules: tuple[Rule, ...], cluster: ClusterSpec) -> tuple[Rule, ...]:
    return tuple(rule for rule in rules if not affinity_miss(rule.target, cluster))


def with_rules(workload: Workload, group: Group, rules: tuple[Rule, ...]) -> Group:
    if not rules:
        return group
    return _overridden(group, rules, None if group.plain else [*workload.groups].index(group.name))


@lru_cache(maxsize=1024)
def _overridden(group: Group, rules: tuple[Rule, ...], position: int | None) -> Group:
    manifest = group.template.manifest
    named = manifest | {"metadata": manifest["metadata"] | {"name": group.object_name(0)}}
    result = apply_rules(named, rules, position)
    try:
        return group.made_from(result)
    except ValueError:
        raise OverrideError(f"{rules[-1].policy} removes the task that is split") from None


def _visible(table: Mapping[Ref, T], namespace: str) -> list[T]:
    return [item for ref, item in table.items() if ref.namespace in ("", namespace)]


def _subjects(workload: Workload, group: Group, index: int) -> list[Subject]:
    """A policy may select the workload or its child."""
    kind, namespace, child = workload.kind, workload.namespace, group.template.manifest
    name = group.object_name(index)
    return [
        Subject(kind.api_version, kind.name, namespace, workload.name, workload.labels),
        Subject(child["apiVersion"], child["kind"], namespace, name, group.template.labels),
    ]
