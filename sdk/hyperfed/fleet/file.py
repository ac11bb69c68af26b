"""Reads and checks a fleet file, and expands its groups into nodes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from hyperfed import pods
from hyperfed.allowance import PRIVILEGES
from hyperfed.errors import InvalidError, Problem
from hyperfed.fleet.devices import MAX_FLEET_DEVICES, DeviceGroup, check_devices
from hyperfed.fleet.kueue import Kueue, check_kueue
from hyperfed.fleet.sharing import Published, Sharing
from hyperfed.jsontypes import Json
from hyperfed.kinds import podgroups
from hyperfed.kinds.podgroups import GangScheduler
from hyperfed.manifests.objects.cluster import NodePool, PodAddress, Taint
from hyperfed.manifests.parsing.limits import MAX_FLEET_NODES
from hyperfed.manifests.parsing.plain import plain_copy
from hyperfed.manifests.parsing.sources import read_file
from hyperfed.manifests.parsing.tree import locate
from hyperfed.manifests.validation.fields import (
    Count,
    DnsLabel,
    LabelKey,
    Labels,
    LabelValue,
    Model,
    NodeResources,
)
from hyperfed.manifests.validation.names import MAX_LABEL
from hyperfed.manifests.validation.report import Report, at
from hyperfed.manifests.validation.structure import validate
from hyperfed.quantity import UNIT, format_quantity
from hyperfed.registry import CLUSTER
from hyperfed.sharing.cards import GPU, is_card
from hyperfed.sharing.units import PRODUCT
from hyperfed.topology.tiers import MOST_TIERS

_POD_SLOTS = {"pods": 110 * UNIT}
_PLATFORM = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}

GangSchedulerName = Literal["volcano", "scheduler-plugins", "scheduler-plugins-legacy", "none"]
_GANG_SCHEDULERS = {
    "volcano": (GangScheduler(podgroups.VOLCANO, "volcano"),),
    "scheduler-plugins": (GangScheduler(podgroups.PLUGINS, "scheduler-plugins-scheduler"),),
    "scheduler-plugins-legacy": (
        GangScheduler(podgroups.LEGACY_PLUGINS, "scheduler-plugins-scheduler"),
    ),
    "none": (),
}


@dataclass(frozen=True, slots=True)
class FleetNode:
    """One node. Amounts are in thousandths, and include those of its shared cards."""

    name: str
    labels: dict[str, str]
    taints: tuple[pods.Taint, ...]
    unschedulable: bool
    allocatable: dict[str, int]
    used: dict[str, int]
    devices: tuple[DeviceGroup, ...] = ()
    annotations: dict[str, str] = field(default_factory=dict)
    tenant_annotations: dict[str, str] = field(default_factory=dict)
    """Those of the pod that holds what is `used`."""


class NodeGroup(Model):
    """A group of identical nodes. `used` is what other tenants use on each of them."""

    count: Annotated[Count, Field(le=MAX_FLEET_NODES)] = 1
    resources: NodeResources
    labels: Labels = Field(default_factory=dict)
    taints: list[Taint] = Field(default_factory=list)
    unschedulable: bool = False
    used: NodeResources = Field(default_factory=dict)
    devices: list[DeviceGroup] = Field(default_factory=list)
    sharing: Sharing | None = None

    @property
    def gpus(self) -> int:
        return pods.amounts(self.resources).get(GPU, 0)

    def published(self) -> Published:
        given = Published(_POD_SLOTS | pods.amounts(self.resources), self.labels)
        return self.sharing.published(*given) if self.sharing else given


class FleetCluster(Model):
    name: DnsLabel
    labels: Labels = Field(default_factory=dict)
    region: LabelValue = ""
    zone: LabelValue = ""
    provider: LabelValue = ""
    network: LabelValue = ""
    pod_address: PodAddress = ""
    taints: list[Taint] = Field(default_factory=list)
    autoscaling: list[NodePool] = Field(default_factory=list)
    volcano: bool = True
    kueue: Kueue | None = None
    gang_scheduler: GangSchedulerName = "volcano"
    operator_gang_scheduler: Literal["", "volcano"] = ""
    admission: list[Literal["ExtendedResourceToleration"]] = Field(default_factory=list)
    topology: Annotated[list[LabelKey], Field(max_length=MOST_TIERS)] = Field(default_factory=list)
    topology_source: Literal["Labels", "HyperNodes"] = "Labels"
    privileges: list[str] = Field(default_factory=list)
    nodes: list[NodeGroup] = Field(default_factory=list)

    def manifest(self) -> Json:
        """Return the Cluster object that stands for it."""
        own = {"name", "labels", "gang_scheduler", "operator_gang_scheduler", "admission", "nodes"}
        own |= {"topology", "topology_source", "privileges"}
        spec = self.model_dump(exclude_defaults=True, exclude=own | {"volcano", "kueue"})
        labels = {"labels": dict(self.labels)} if self.labels else {}
        return {
            "apiVersion": CLUSTER.api_version,
            "kind": CLUSTER.name,
            "metadata": {"name": self.name, **labels},
            "spec": spec,
        }

    def gang_schedulers(self) -> tuple[GangScheduler, ...]:
        absent = self.gang_scheduler == "volcano" and not self.volcano
        return () if absent else _GANG_SCHEDULERS[self.gang_scheduler]

    def resource_names(self) -> set[str]:
        """Return the resources that its nodes have, or would once an autoscaler has added them."""
        names = {name for group in self.nodes for name in group.published()[0] if not is_card(name)}
        return names.union(*(pool.resources for pool in self.autoscaling))

    @property
    def has_devices(self) -> bool:
        return any(group.devices for group in self.nodes)

    def device_count(self) -> int:
        return sum(group.count * each.count for group in self.nodes for each in group.devices)

    def expand(self) -> list[FleetNode]:
        nodes: list[FleetNode] = []
        for group in self.nodes:
            taints = tuple(pods.Taint(t.key, t.value, t.effect) for t in group.taints)
            (allocatable, own_labels), used = group.published(), pods.amounts(group.used)
            for _ in range(group.count):
                name = f"{self.name}-{len(nodes)}"
                labels = {pods.HOSTNAME: name, **_PLATFORM, **own_labels}
                nodes.append(
                    FleetNode(
                        name,
                        labels,
                        taints,
                        group.unschedulable,
                        {**allocatable},
                        {**used},
                        tuple(group.devices),
                    )
                )
                if group.sharing:
                    nodes[-1] = _shared_out(nodes[-1], group.sharing, group.gpus)
        return nodes


def _shared_out(node: FleetNode, sharing: Sharing, gpus: int) -> FleetNode:
    used, held = sharing.tenant(node.name, node.used)
    annotations = sharing.node_annotations(node.name, gpus, node.labels[PRODUCT])
    return replace(node, used=used, annotations=annotations, tenant_annotations=held)


class Fleet(Model):
    clusters: Annotated[list[FleetCluster], Field(min_length=1)]


def load_fleet(path: Path | str) -> Fleet:
    """Read a fleet file. Raises InvalidError with all of its faults."""
    file, entries, faults = read_file(path)
    if faults:
        raise InvalidError(faults)
    if len(entries) != 1:
        message = f"a fleet file holds one document, with a list of clusters; found {len(entries)}"
        raise InvalidError([Problem(message, file=file)])
    try:
        return _parse(entries[0].value)
    except InvalidError as error:
        raise InvalidError(locate(p, file, entries[0]) for p in error.problems) from None


def _parse(value: object) -> Fleet:
    report = Report()
    fleet = validate(Fleet, plain_copy(value), report)
    if fleet:
        report.unique(((f"clusters[{i}].name", c.name) for i, c in enumerate(fleet.clusters)))
        for index, cluster in enumerate(fleet.clusters):
            _check_cluster(cluster, f"clusters[{index}]", report)
        total = sum(group.count for cluster in fleet.clusters for group in cluster.nodes)
        if total > MAX_FLEET_NODES:
            report.error("clusters", f"{total:,} nodes are over the limit of {MAX_FLEET_NODES:,}")
        if (total := sum(c.device_count() for c in fleet.clusters)) > MAX_FLEET_DEVICES:
            limit = f"the limit of {MAX_FLEET_DEVICES:,}"
            report.error("clusters", f"{total:,} devices are over {limit}")
    if report.errors or not fleet:
        raise InvalidError(report.errors)
    return fleet


def _check_topology(cluster: FleetCluster, path: str, report: Report) -> None:
    wanted = {f"{path}.topology[{index}]": key for index, key in enumerate(cluster.topology)}
    report.unique(wanted.items())
    labels = {key for group in cluster.nodes for key in group.labels}
    labels.update(key for pool in cluster.autoscaling for key in pool.labels or ())
    for where, key in wanted.items():
        report.among(where, key, labels, "node with the label")
    if cluster.topology_source == "HyperNodes" and not (cluster.topology and cluster.volcano):
        report.error(f"{path}.topologySource", "HyperNodes need a topology and Volcano")


def _check_cluster(cluster: FleetCluster, path: str, report: Report) -> None:
    count = sum(group.count for group in cluster.nodes)
    allowed = MAX_LABEL - len(f"-{count - 1}")
    if count and len(cluster.name) > allowed:
        report.error(f"{path}.name", f"may have {allowed} characters, since it starts node names")
    devices = {f"{path}.nodes[{i}].devices": g.devices for i, g in enumerate(cluster.nodes)}
    check_devices(devices, report)
    _check_topology(cluster, path, report)
    for index, word in enumerate(cluster.privileges):
        report.among(f"{path}.privileges[{index}]", word, PRIVILEGES, "privilege")
    if cluster.kueue:
        check_kueue(cluster.kueue, f"{path}.kueue", report)
    for name in ("gang_scheduler", "operator_gang_scheduler") if not cluster.volcano else ():
        if name in cluster.model_fields_set and getattr(cluster, name) == "volcano":
            report.error(f"{path}.{to_camel(name)}", "can't be volcano, since volcano is false")
    for index, group in enumerate(cluster.nodes):
        allocatable, labels = group.published()
        if group.sharing:
            here = f"{path}.nodes[{index}]"
            group.sharing.check(group.gpus, pods.amounts(group.used), here, report)
            if len(labels[PRODUCT]) > MAX_LABEL:
                message = f"is too long for a label once it has become {labels[PRODUCT]}"
                report.error(at(f"{here}.labels", PRODUCT), message)
        for name, used in pods.amounts(group.used).items():
            if used > allocatable.get(name, 0):
                has = format_quantity(allocatable.get(name, 0), name)
                report.error(
                    at(f"{path}.nodes[{index}].used", name),
                    f"{group.used[name]} is more than the {has} that a node has",
                    "used counts for each node, not for the group",
                )
