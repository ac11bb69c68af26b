"""Models and validates the Cluster, in which an operator describes a member."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.objects import pod_addresses
from hyperfed.manifests.validation.fields import (
    Count,
    LabelKey,
    Labels,
    LabelValue,
    Manifest,
    Model,
    NodeResources,
    obeys,
)
from hyperfed.manifests.validation.report import Report
from hyperfed.registry import CLUSTER

PodAddress = Annotated[str, obeys(pod_addresses.fault)]


class Taint(Model):
    key: LabelKey
    value: LabelValue = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class NodePool(Model):
    """Nodes that the cluster's autoscaler may grow to `max_nodes`."""

    max_nodes: Count
    resources: NodeResources
    labels: Labels = Field(default_factory=dict)
    taints: list[Taint] = Field(default_factory=list)


class ClusterSpec(Model):
    region: LabelValue | None = None
    zone: LabelValue | None = None
    provider: LabelValue | None = None
    network: LabelValue | None = None
    pod_address: PodAddress | None = None
    taints: list[Taint] | None = None
    unschedulable: bool | None = None
    draining: bool | None = None
    evicted: bool | None = None
    unconfirmed: bool | None = None
    autoscaling: list[NodePool] | None = None


class Cluster(Manifest):
    api_version: str = CLUSTER.api_version
    kind: str = CLUSTER.name
    spec: ClusterSpec | None = None


def check_cluster(obj: Json, report: Report) -> None:
    spec = obj.setdefault("spec", {})
    if report.sound("spec.taints"):
        report.unique(
            (f"spec.taints[{index}]", f"{taint['key']}:{taint['effect']}")
            for index, taint in enumerate(spec.get("taints", ()))
        )
