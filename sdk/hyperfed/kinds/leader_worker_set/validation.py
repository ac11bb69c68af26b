"""Models the LeaderWorkerSet, and validates it as its webhook does."""

from typing import Literal

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import Count, Manifest, Model, Positive
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import LEADER_WORKER_SET

_PATH = "spec.leaderWorkerTemplate"
_REVISION = "-" + "x" * 10
"""A StatefulSet labels its pods with its name and this."""


class SubGroupPolicy(Model):
    sub_group_size: Positive
    sub_group_policy_type: Literal["LeaderWorker", "LeaderExcluded"] | None = None


class LeaderWorkerTemplate(Model):
    worker_template: Json
    leader_template: Json | None = None
    size: Positive | None = None
    restart_policy: str | None = None
    sub_group_policy: SubGroupPolicy | None = None
    volume_claim_templates: list[Json] | None = None
    persistent_volume_claim_retention_policy: Json | None = None


class LeaderWorkerSetSpec(Model):
    leader_worker_template: LeaderWorkerTemplate
    replicas: Count | None = None
    startup_policy: Literal["LeaderCreated", "LeaderReady"] | None = None
    rollout_strategy: Json | None = None
    network_config: Json | None = None


class LeaderWorkerSet(Manifest):
    api_version: str = LEADER_WORKER_SET.api_version
    kind: str = LEADER_WORKER_SET.name
    spec: LeaderWorkerSetSpec


def check_leader_worker_set(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec, sound = mapping_at(obj, "spec"), report.sound("spec")
    group = mapping_at(spec, "leaderWorkerTemplate")
    claims = workloads.claim_names(group, "volumeClaimTemplates")
    for field in ("leaderTemplate", "workerTemplate"):
        check_template_at(group, field, _PATH, report, LeaderWorkerTemplate, claims)
        pod = mapping_at(mapping_at(group, field), "spec")
        if pod.get("restartPolicy") in ("Never", "OnFailure"):
            message = "must be Always, since a StatefulSet runs these pods"
            report.error(f"{_PATH}.{field}.spec.restartPolicy", message)
    if not sound:
        return
    size, replicas = group.get("size", 1), spec.get("replicas", 1)
    part = group.get("subGroupPolicy", {}).get("subGroupSize")
    if part and (part > size or (size % part and (size - 1) % part)):
        message = f"must divide the size of {size}, with or without the leader"
        report.error(f"{_PATH}.subGroupPolicy.subGroupSize", message)
    if workloads.check_pod_count(size * replicas, "spec.replicas", report):
        index = f"-{max(replicas - 1, 0)}" if size > 1 else ""
        check_derived(obj, [index + _REVISION], report, service=True)


SCHEMA = Schema(LeaderWorkerSet, check_leader_worker_set, evolving=True)
