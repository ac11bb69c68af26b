"""Models and validates Karmada's OverridePolicy and ClusterOverridePolicy."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.selection import (
    ClusterAffinity,
    ResourceSelector,
    check_affinity,
    check_resource_selectors,
)
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation.fields import Annotations, Labels, Manifest, Model, Text, obeys
from hyperfed.manifests.validation.report import Report, show
from hyperfed.registry import CLUSTER_OVERRIDE_POLICY, OVERRIDE_POLICY


def _pointer(text: str) -> str:
    if not text.startswith("/"):
        return f"{show(text)} is not a JSON pointer such as /spec/tasks/0/replicas"
    return "in a JSON pointer, write ~ as ~0 and / as ~1" if re.search("~(?![01])", text) else ""


Pointer = Annotated[str, obeys(_pointer)]
Operator = Literal["add", "remove", "replace"]


class PlaintextOverrider(Model):
    path: Pointer
    operator: Operator
    value: Any = None


class ImagePredicate(Model):
    path: Pointer


class ImageOverrider(Model):
    component: Literal["Registry", "Repository", "Tag"]
    operator: Operator
    value: str | None = None
    predicate: ImagePredicate | None = None


class CommandOverrider(Model):
    container_name: Text
    operator: Literal["add", "remove"]
    value: list[str] | None = None


class LabelsOverrider(Model):
    operator: Operator
    value: Labels


class AnnotationsOverrider(Model):
    operator: Operator
    value: Annotations


class EmbeddedPatch(Model):
    sub_path: Pointer
    operator: Operator
    value: Any = None


class FieldOverrider(Model):
    field_path: Pointer
    # A field named `json` would hide a method of every pydantic model.
    json_patches: list[EmbeddedPatch] | None = Field(default=None, alias="json")
    yaml_patches: list[EmbeddedPatch] | None = Field(default=None, alias="yaml")


class Overriders(Model):
    image_overrider: list[ImageOverrider] | None = None
    command_overrider: list[CommandOverrider] | None = None
    args_overrider: list[CommandOverrider] | None = None
    labels_overrider: list[LabelsOverrider] | None = None
    annotations_overrider: list[AnnotationsOverrider] | None = None
    field_overrider: list[FieldOverrider] | None = None
    plaintext: list[PlaintextOverrider] | None = None


class OverrideRule(Model):
    target_cluster: ClusterAffinity | None = None
    overriders: Overriders


class OverrideSpec(Model):
    """`target_cluster` and `overriders` are the older way to write a single rule."""

    resource_selectors: list[ResourceSelector] | None = None
    override_rules: list[OverrideRule] | None = None
    target_cluster: ClusterAffinity | None = None
    overriders: Overriders | None = None


class OverridePolicy(Manifest):
    api_version: str = OVERRIDE_POLICY.api_version
    kind: str = OVERRIDE_POLICY.name
    spec: OverrideSpec


class ClusterOverridePolicy(Manifest):
    api_version: str = CLUSTER_OVERRIDE_POLICY.api_version
    kind: str = CLUSTER_OVERRIDE_POLICY.name
    spec: OverrideSpec


def check_override_policy(obj: Json, report: Report) -> None:
    spec = mapping_at(obj, "spec")
    check_resource_selectors(obj, report)
    older = "targetCluster" in spec or any(mapping_at(spec, "overriders").values())
    if older and spec.get("overrideRules"):
        message = "can't stand beside the older targetCluster and overriders"
        report.error("spec.overrideRules", message, "move those into a rule")
    for path, rule in (("spec", spec), *mappings_at(spec, "overrideRules", "spec")):
        if report.sound(where := f"{path}.targetCluster"):
            check_affinity(rule.get("targetCluster", {}), where, report)
        if report.sound(where := f"{path}.overriders"):
            _check_overriders(rule.get("overriders", {}), where, report)


def _check_overriders(overriders: Json, path: str, report: Report) -> None:
    changes = list(mappings_at(overriders, "plaintext", path))
    for where, item in mappings_at(overriders, "fieldOverrider", path):
        if item.get("json") and item.get("yaml"):
            report.error(where, "takes json or yaml, not both")
        changes += [*mappings_at(item, "json", where), *mappings_at(item, "yaml", where)]
    for where, item in changes:
        if item["operator"] != "remove" and "value" not in item:
            report.error(f"{where}.value", f"is required for {item['operator']}")
    for where, item in mappings_at(overriders, "imageOverrider", path):
        if item["operator"] != "remove" and not item.get("value"):
            report.error(f"{where}.value", f"is required for {item['operator']}")
