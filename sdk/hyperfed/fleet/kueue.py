"""Describes the Kueue of a cluster in a fleet file, and builds its objects."""

from collections.abc import Collection, Iterator
from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kueue import fixtures
from hyperfed.kueue.integrations import INTEGRATIONS
from hyperfed.manifests.objects.cluster import Taint
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.fields import (
    DnsSubdomain,
    LabelKey,
    Labels,
    LabelValue,
    Model,
    NodeResources,
    Positive,
    Reference,
)
from hyperfed.manifests.validation.report import Report, at, show

_PLAIN = "default"
_UNLIMITED = "unlimited"
"""The flavor for what a ClusterQueue sets no quota for. Kueue would admit none of that."""
_PLENTY = "1P"
_ALWAYS_REQUESTABLE = ("cpu", "memory", "ephemeral-storage")


class Toleration(Model):
    key: LabelKey
    operator: Literal["Equal", "Exists"] = "Equal"
    value: LabelValue = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""


class ResourceFlavor(Model):
    name: DnsSubdomain
    node_labels: Labels = Field(default_factory=dict)
    node_taints: list[Taint] = Field(default_factory=list)
    tolerations: list[Toleration] = Field(default_factory=list)


class FlavorQuota(Model):
    name: DnsSubdomain = _PLAIN
    nominal_quota: Annotated[NodeResources, Field(min_length=1)]
    borrowing_limit: NodeResources = Field(default_factory=dict)
    lending_limit: NodeResources = Field(default_factory=dict)

    def limits(self) -> dict[str, NodeResources]:
        return {
            "nominalQuota": self.nominal_quota,
            "borrowingLimit": self.borrowing_limit,
            "lendingLimit": self.lending_limit,
        }


class Preemption(Model):
    within_cluster_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    reclaim_within_cohort: Literal["Never", "LowerPriority", "Any"] = "Never"


class ClusterQueue(Model):
    name: DnsSubdomain
    cohort: Reference = ""
    local_queues: list[str] = Field(default_factory=lambda: ["default/default"])
    """Each as NAMESPACE/NAME."""
    flavors: Annotated[list[FlavorQuota], Field(min_length=1, max_length=16)]
    preemption: Preemption = Field(default_factory=Preemption)
    queueing_strategy: Literal["BestEffortFIFO", "StrictFIFO"] = "BestEffortFIFO"


class Kueue(Model):
    integrations: list[str] = Field(default_factory=lambda: list(INTEGRATIONS))
    pods_ready_seconds: Positive = 1800
    resource_flavors: list[ResourceFlavor] = Field(default_factory=list)
    cluster_queues: Annotated[list[ClusterQueue], Field(min_length=1)]

    def objects(self, resources: Collection[str]) -> Iterator[Json]:
        """Yield Kueue's objects for a cluster whose nodes have these resources."""
        flavors = {name: ResourceFlavor(name=name) for name in (_PLAIN, _UNLIMITED)}
        for name, flavor in (flavors | {f.name: f for f in self.resource_flavors}).items():
            spec = flavor.model_dump(exclude_defaults=True, exclude={"name"})
            yield _object(fixtures.FLAVOR, {"name": name}, spec)
        for queue in self.cluster_queues:
            spec = _cluster_queue(queue, {*resources, *_ALWAYS_REQUESTABLE} - {"pods"})
            yield _object(fixtures.CLUSTER_QUEUE, {"name": queue.name}, spec)
            for namespace, _, name in (text.partition("/") for text in queue.local_queues):
                metadata = {"namespace": namespace, "name": name}
                yield _object(fixtures.LOCAL_QUEUE, metadata, {"clusterQueue": queue.name})

    def contents(self, resources: Collection[str]) -> dict[Ref, str]:
        """Return the fixtures that the cluster's agent would report, each with its content."""
        found = {Ref(fixtures.INSTALLATION, "", ""): ""}
        for kind in INTEGRATIONS.keys() - set(self.integrations):
            found[Ref(fixtures.UNMANAGED, "", INTEGRATIONS[kind])] = ""
        for obj in self.objects(resources):
            kind, metadata = obj["kind"], obj["metadata"]
            ref = Ref(kind, metadata.get("namespace", ""), metadata["name"])
            found[ref] = fixtures.content_of(kind, obj)
        return found


def _object(kind: str, metadata: Json, spec: Json) -> Json:
    api_version = f"{fixtures.GROUP}/v1beta2"
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _cluster_queue(queue: ClusterQueue, resources: set[str]) -> Json:
    groups = [_resource_group(queue.flavors)]
    if rest := sorted(resources - queue.flavors[0].nominal_quota.keys()):
        plenty = FlavorQuota(name=_UNLIMITED, nominal_quota=dict.fromkeys(rest, _PLENTY))
        groups.append(_resource_group([plenty]))
    return {
        "namespaceSelector": {},
        "resourceGroups": groups,
        "preemption": queue.preemption.model_dump(),
        "queueingStrategy": queue.queueing_strategy,
        **({"cohortName": queue.cohort} if queue.cohort else {}),
    }


def _resource_group(flavors: list[FlavorQuota]) -> Json:
    covered = list(flavors[0].nominal_quota)

    def limits(flavor: FlavorQuota, resource: str) -> Json:
        given = flavor.limits().items()
        return {"name": resource} | {
            k: str(each[resource]) for k, each in given if resource in each
        }

    quotas = [{"name": f.name, "resources": [limits(f, r) for r in covered]} for f in flavors]
    return {"coveredResources": covered, "flavors": quotas}


def check_kueue(kueue: Kueue, path: str, report: Report) -> None:
    for index, kind in enumerate(kueue.integrations):
        if kind not in INTEGRATIONS:
            message = f"Kueue has no integration for {show(kind)}"
            report.error(f"{path}.integrations[{index}]", message, f"use {', '.join(INTEGRATIONS)}")
    flavors = [(f"{path}.resourceFlavors[{i}]", f) for i, f in enumerate(kueue.resource_flavors)]
    queues = [(f"{path}.clusterQueues[{i}]", q) for i, q in enumerate(kueue.cluster_queues)]
    report.unique((f"{where}.name", flavor.name) for where, flavor in flavors)
    report.unique((f"{where}.name", queue.name) for where, queue in queues)
    for where, flavor in flavors:
        if flavor.name == _UNLIMITED:
            report.error(f"{where}.name", "is the flavor of the resources that have no quota")
    local_queues = [
        (f"{where}.localQueues[{index}]", text)
        for where, queue in queues
        for index, text in enumerate(queue.local_queues)
    ]
    report.unique(local_queues)
    for where, text in local_queues:
        namespace, _, name = text.partition("/")
        if names.dns_label(namespace) or names.dns_label(name):
            report.error(where, f"{show(text)} is not a namespace and a name, such as lab/default")
    known = list(dict.fromkeys([_PLAIN, *(flavor.name for flavor in kueue.resource_flavors)]))
    for where, queue in queues:
        _check_quotas(queue, known, where, report)


def _check_quotas(queue: ClusterQueue, known: list[str], path: str, report: Report) -> None:
    flavors = [(f"{path}.flavors[{index}]", each) for index, each in enumerate(queue.flavors)]
    covered = queue.flavors[0].nominal_quota.keys()
    report.unique((f"{where}.name", flavor.name) for where, flavor in flavors)
    for where, flavor in flavors:
        if flavor.name not in known:
            hint = f"add it to resourceFlavors, or use {', '.join(known)}"
            report.error(f"{where}.name", f"there is no flavor {flavor.name}", hint)
        if flavor.nominal_quota.keys() != covered:
            message = f"must name the same resources as the first flavor: {', '.join(covered)}"
            report.error(f"{where}.nominalQuota", message)
        for field, amounts in list(flavor.limits().items())[1:]:
            if amounts and not queue.cohort:
                report.error(f"{where}.{field}", "needs a cohort")
            for resource in sorted(amounts.keys() - covered):
                report.error(at(f"{where}.{field}", resource), "has no nominalQuota")
