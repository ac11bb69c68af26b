"""Models the JobSet, and validates it as its webhook does."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.batch.validation import BatchJobSpec, check_batch_spec, pods_at_once
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import Count, DnsLabel, Manifest, Model
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import JOBSET


class JobTemplate(Model):
    metadata: Json | None = None
    spec: BatchJobSpec


class JobDependency(Model):
    name: str
    status: Literal["Ready", "Complete"]


class JobSetJob(Model):
    name: DnsLabel
    template: JobTemplate
    replicas: Count | None = None
    group_name: DnsLabel | None = None
    depends_on: list[JobDependency] | None = None


class JobSetSuccessPolicy(Model):
    operator: Literal["All", "Any"]
    target_replicated_jobs: list[str] | None = None


class JobSetFailurePolicy(Model):
    max_restarts: Count | None = None
    restart_strategy: str | None = None
    rules: list[Json] | None = None


class StartupPolicy(Model):
    startup_policy_order: Literal["AnyOrder", "InOrder"]


class Coordinator(Model):
    replicated_job: str
    job_index: Count | None = None
    pod_index: Count | None = None


class JobSetSpec(Model):
    replicated_jobs: Annotated[list[JobSetJob], Field(min_length=1)]
    network: Json | None = None
    success_policy: JobSetSuccessPolicy | None = None
    failure_policy: JobSetFailurePolicy | None = None
    startup_policy: StartupPolicy | None = None
    coordinator: Coordinator | None = None
    volume_claim_policies: list[Json] | None = None
    ttl_seconds_after_finished: Count | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class JobSet(Manifest):
    api_version: str = JOBSET.api_version
    kind: str = JOBSET.name
    spec: JobSetSpec


def check_jobset(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec = mapping_at(obj, "spec")
    sound, jobs = report.sound("spec"), list(mappings_at(spec, "replicatedJobs", "spec"))
    claims = [
        name
        for _, policy in mappings_at(spec, "volumeClaimPolicies", "")
        for name in workloads.claim_names(policy, "templates")
    ]
    for where, job in jobs:
        inner = mapping_at(mapping_at(job, "template"), "spec")
        check_batch_spec(inner, f"{where}.template.spec", report, in_set=True, claims=claims)
    if not sound:
        return
    report.unique((f"{where}.name", job["name"]) for where, job in jobs)
    check_references(spec, "spec", report)
    workloads.check_manager(spec, "spec", ("jobset.sigs.k8s.io/jobset-controller",), report)
    pods = sum(job.get("replicas", 1) * pods_at_once(job["template"]["spec"]) for _, job in jobs)
    if workloads.check_pod_count(pods, "spec.replicatedJobs", report):
        check_derived(obj, [_suffix(job) for _, job in jobs], report, service=True)


def _suffix(job: Json) -> str:
    spec, suffix = job["template"]["spec"], f"-{job['name']}-{max(job.get('replicas', 1) - 1, 0)}"
    if spec.get("completionMode", "Indexed") == "Indexed" and "completions" in spec:
        return f"{suffix}-{max(spec['completions'] - 1, 0)}-xxxxx"
    return suffix


def check_references(spec: Json, path: str, report: Report) -> None:
    """Check that what names a replicated job in a JobSet's spec finds one."""
    in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    known: dict[str, Json] = {}
    for where, job in mappings_at(spec, "replicatedJobs", path):
        for place, other in mappings_at(job, "dependsOn", where):
            report.among(f"{place}.name", other["name"], known, "earlier replicatedJob")
        if in_order and job.get("dependsOn"):
            report.error(f"{where}.dependsOn", "can't stand beside startupPolicyOrder: InOrder")
        known[job["name"]] = job
    rules = mappings_at(spec.get("failurePolicy", {}), "rules", f"{path}.failurePolicy")
    for where, policy in [(f"{path}.successPolicy", spec.get("successPolicy", {})), *rules]:
        targets = policy.get("targetReplicatedJobs")
        for index, name in enumerate(targets if isinstance(targets, list) else ()):
            place = f"{where}.targetReplicatedJobs[{index}]"
            report.among(place, str(name), known, "replicatedJob")
    if coordinator := spec.get("coordinator"):
        name = coordinator["replicatedJob"]
        if report.among(f"{path}.coordinator.replicatedJob", name, known, "replicatedJob"):
            counts = {
                "jobIndex": known[name].get("replicas", 1),
                "podIndex": known[name]["template"]["spec"].get("completions", 1),
            }
            for field, count in counts.items():
                if coordinator.get(field, 0) >= count:
                    report.error(f"{path}.coordinator.{field}", f"must be below {count}")


SCHEMA = Schema(JobSet, check_jobset, evolving=True)
