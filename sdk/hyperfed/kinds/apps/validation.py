"""Models the Deployment and the StatefulSet, and validates them as the API server does."""

import re
from typing import Annotated, Literal

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.selection import LabelSelector, check_label_selector
from hyperfed.manifests.objects.volume_claims import PersistentVolumeClaimSpec, check_claim_spec
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import names, workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import (
    Annotations,
    Count,
    DnsLabel,
    Labels,
    Manifest,
    Model,
    blank_or,
)
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import DEPLOYMENT, STATEFUL_SET

_REVISION = "-" + "x" * 10
"""A StatefulSet labels its pods with its name and this."""
_REVISION_NOTE = "deployment.kubernetes.io/revision"
_Retention = Literal["Retain", "Delete"]


class RollingUpdate(Model):
    max_surge: int | str | None = None
    max_unavailable: int | str | None = None


class DeploymentStrategy(Model):
    type: Literal["Recreate", "RollingUpdate"] | None = None
    rolling_update: RollingUpdate | None = None


class _AppsSpec(Model):
    selector: LabelSelector
    template: Json
    replicas: Count | None = None
    min_ready_seconds: Count | None = None
    revision_history_limit: Count | None = None


class DeploymentSpec(_AppsSpec):
    strategy: DeploymentStrategy | None = None
    paused: bool | None = None
    progress_deadline_seconds: Count | None = None


class Deployment(Manifest):
    api_version: str = DEPLOYMENT.api_version
    kind: str = DEPLOYMENT.name
    spec: DeploymentSpec


class PartitionedUpdate(Model):
    partition: Count | None = None
    max_unavailable: int | str | None = None


class UpdateStrategy(Model):
    type: Literal["OnDelete", "RollingUpdate"] | None = None
    rolling_update: PartitionedUpdate | None = None


class ClaimMetadata(Model):
    name: DnsLabel
    namespace: str | None = None
    labels: Labels | None = None
    annotations: Annotations | None = None


class ClaimTemplate(Model):
    api_version: str | None = None
    kind: str | None = None
    metadata: ClaimMetadata
    spec: PersistentVolumeClaimSpec
    status: Json | None = None


class RetentionPolicy(Model):
    when_deleted: _Retention | None = None
    when_scaled: _Retention | None = None


class Ordinals(Model):
    start: Count | None = None


class StatefulSetSpec(_AppsSpec):
    service_name: Annotated[str, blank_or(names.dns_label)] | None = None
    pod_management_policy: Literal["OrderedReady", "Parallel"] | None = None
    update_strategy: UpdateStrategy | None = None
    volume_claim_templates: list[ClaimTemplate] | None = None
    persistent_volume_claim_retention_policy: RetentionPolicy | None = None
    ordinals: Ordinals | None = None


class StatefulSet(Manifest):
    api_version: str = STATEFUL_SET.api_version
    kind: str = STATEFUL_SET.name
    spec: StatefulSetSpec


def _check_pods(obj: Json, model: type[Model], report: Report) -> bool:
    """Check what both kinds have, and return whether the types in the spec are right."""
    workloads.check_annotations(obj, report)
    spec = mapping_at(obj, "spec")
    claims = workloads.claim_names(spec, "volumeClaimTemplates")
    check_template_at(spec, "template", "spec", report, model, claims)
    if not report.sound("spec"):
        return False
    pod, labels = (
        spec["template"]["spec"],
        mapping_at(spec["template"], "metadata").get("labels", {}),
    )
    if pod.get("restartPolicy") in ("Never", "OnFailure"):
        report.error("spec.template.spec.restartPolicy", f"must be Always in a {obj['kind']}")
    if "activeDeadlineSeconds" in pod:
        report.error("spec.template.spec.activeDeadlineSeconds", f"can't be set in a {obj['kind']}")
    check_label_selector(spec, labels, "spec", report)
    if not (report.errors or selectors.matches(selectors.from_object(spec["selector"]), labels)):
        report.error("spec.selector", "doesn't match the labels of the pod template")
    return workloads.check_pod_count(spec.get("replicas", 1), "spec.replicas", report)


def _check_strategy(spec: Json, field: str, report: Report) -> None:
    strategy, path = spec.get(field, {}), f"spec.{field}.rollingUpdate"
    if "rollingUpdate" in strategy and strategy.get("type", "RollingUpdate") != "RollingUpdate":
        report.error(path, f"can't be set with the type {strategy['type']}")
    limits = strategy.get("rollingUpdate", {})
    for name, value in limits.items():
        if value < 0 if isinstance(value, int) else not re.fullmatch("[0-9]{1,9}%", value):
            report.error(f"{path}.{name}", "must be a number of pods, or a percentage such as 25%")
    surge = limits.get("maxSurge", "25%" if field == "strategy" else 0)
    if {limits.get("maxUnavailable"), surge} <= {0, "0%"}:
        report.error(f"{path}.maxUnavailable", "can't be 0 unless pods may be added meanwhile")


def check_deployment(obj: Json, report: Report) -> None:
    # The member's controller counts its own rollouts there.
    mapping_at(mapping_at(obj, "metadata"), "annotations").pop(_REVISION_NOTE, None)
    if not _check_pods(obj, DeploymentSpec, report):
        return
    spec = obj["spec"]
    _check_strategy(spec, "strategy", report)
    if spec.get("progressDeadlineSeconds", 600) <= spec.get("minReadySeconds", 0):
        report.error("spec.progressDeadlineSeconds", "must be more than minReadySeconds")
    if spec.get("paused"):
        report.warn(
            "spec.paused", "also keeps the pods from starting, should the hub place it anew"
        )


def check_stateful_set(obj: Json, report: Report) -> None:
    if not _check_pods(obj, StatefulSetSpec, report):
        return
    spec = obj["spec"]
    _check_strategy(spec, "updateStrategy", report)
    check_derived(obj, [_REVISION], report, dots=False)
    claims = list(mappings_at(spec, "volumeClaimTemplates", "spec"))
    report.unique((f"{path}.metadata.name", claim["metadata"]["name"]) for path, claim in claims)
    for path, claim in claims:
        check_claim_spec(claim["spec"], f"{path}.spec", report)
    if spec.get("persistentVolumeClaimRetentionPolicy", {}).get("whenDeleted") == "Delete":
        report.warn(
            "spec.persistentVolumeClaimRetentionPolicy.whenDeleted",
            "is taken as Retain, or a preemption or a restart would delete the data",
            "delete the claims in the member cluster when you are done",
        )


DEPLOYMENT_SCHEMA = Schema(Deployment, check_deployment, evolving=True)
STATEFUL_SET_SCHEMA = Schema(StatefulSet, check_stateful_set, evolving=True)
