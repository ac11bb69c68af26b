"""Models and validates Volcano's Queue."""

from itertools import combinations
from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import (
    Count,
    Int32,
    LabelKey,
    Manifest,
    Model,
    Quantity,
    Reference,
)
from hyperfed.manifests.validation.pod_fields import tidy_quantity
from hyperfed.manifests.validation.report import Report, at
from hyperfed.quantity import parse_quantity
from hyperfed.registry import QUEUE

HUB_ONLY = ("capability", "guarantee", "deserved", "parent")
"""The fields that a member's copy lacks."""

_FLEET_WIDE = ("capability", "weight", "priority")

Resources = dict[LabelKey, Quantity]


class Guarantee(Model):
    resource: Resources | None = None


class NodeGroups(Model):
    required_during_scheduling_ignored_during_execution: list[str] | None = None
    preferred_during_scheduling_ignored_during_execution: list[str] | None = None


class QueueAffinity(Model):
    node_group_affinity: NodeGroups | None = None
    node_group_anti_affinity: NodeGroups | None = None


class ExtendCluster(Model):
    name: str | None = None
    weight: Int32 | None = None
    capacity: Resources | None = None


class QueueSpec(Model):
    capability: Resources | None = None
    weight: Annotated[int, Field(ge=1, le=65535)] | None = None
    priority: Count | None = None
    deserved: Resources | None = None
    guarantee: Guarantee | None = None
    parent: Reference | None = None
    reclaimable: bool | None = None
    affinity: QueueAffinity | None = None
    extend_clusters: list[ExtendCluster] | None = None
    type: str | None = None
    dequeue_strategy: Literal["traverse", "fifo"] | None = None


class Queue(Manifest):
    api_version: str = QUEUE.api_version
    kind: str = QUEUE.name
    spec: QueueSpec | None = None


def check_queue(obj: Json, report: Report) -> None:
    spec = obj.setdefault("spec", {})
    if not report.sound("spec"):
        return
    known = (field.alias for field in QueueSpec.model_fields.values())
    others = [name for name in known if name and name in spec and name not in _FLEET_WIDE]
    if unused := [name for name in others if name in HUB_ONLY]:
        report.warn(
            f"spec.{unused[0]}",
            f"neither the hub nor the members apply {', '.join(unused)}",
            f"the hub applies {', '.join(_FLEET_WIDE)} across the fleet",
        )
    if local := [name for name in others if name not in HUB_ONLY]:
        report.warn(
            f"spec.{local[0]}",
            f"only the members apply {', '.join(local)}, each on its own",
            f"the hub applies {', '.join(_FLEET_WIDE)} across the fleet",
        )
    rising = {
        "guarantee.resource": spec.get("guarantee", {}).get("resource", {}),
        "deserved": spec.get("deserved", {}),
        "capability": spec.get("capability", {}),
    }
    for resources in (
        *rising.values(),
        *(c.get("capacity", {}) for c in spec.get("extendClusters", ())),
    ):
        resources.update({name: tidy_quantity(value) for name, value in resources.items()})
    for (lower, less), (upper, more) in combinations(rising.items(), 2):
        for name, value in less.items():
            if name in more and parse_quantity(value) > parse_quantity(more[name]):
                report.error(at(f"spec.{lower}", name), f"is above the {more[name]} of {upper}")
