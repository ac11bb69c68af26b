"""Validates a TrainingRuntime or a ClusterTrainingRuntime as Trainer's webhook does."""

from hyperfed.jsontypes import Json
from hyperfed.kinds.jobset.validation import check_references
from hyperfed.kinds.trainjob.model import ClusterTrainingRuntime, TrainingRuntime
from hyperfed.kinds.trainjob.runtimes import (
    CONTAINERS,
    MAX_JOBS,
    MAX_SUMMARY_BYTES,
    ancestor_of,
    containers_of,
    summary_of,
)
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import labels
from hyperfed.manifests.validation.pod_fields import check_fields
from hyperfed.manifests.validation.pod_template import check_partial_spec
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema

_SET = "spec.template.spec"
_EXCLUSIVE = {
    "mlPolicy": ("torch", "mpi", "jax", "xgboost", "flux"),
    "podGroupPolicy": ("coscheduling", "volcano"),
}


def check_runtime(obj: Json, report: Report) -> None:
    if not report.sound("spec"):
        return
    spec = obj["spec"]
    for policy, fields in _EXCLUSIVE.items():
        given = [field for field in fields if field in spec.get(policy, {})]
        for field in given[1:]:
            report.error(f"spec.{policy}.{field}", f"can't stand beside {given[0]}")
    _check_metadata(spec["template"], "spec.template", report)
    jobset = spec["template"]["spec"]
    jobs = list(mappings_at(jobset, "replicatedJobs", _SET))
    if len(jobs) > MAX_JOBS:
        report.error(f"{_SET}.replicatedJobs", f"can have at most {MAX_JOBS} entries")
        return
    report.unique((f"{where}.name", job["name"]) for where, job in jobs)
    check_references(jobset, _SET, report)
    for where, job in jobs:
        _check_job(job, where, report)
    if report.sound("spec") and len(summary_of(obj).encode()) > MAX_SUMMARY_BYTES:
        limit = f"{MAX_SUMMARY_BYTES // 1024} KiB"
        report.error("spec", f"is over the limit of {limit}, without its commands and variables")


def _check_metadata(template: Json, path: str, report: Report) -> None:
    check_fields({"metadata": template.get("metadata", {})}, "PodTemplateSpec", path, report)
    if report.sound(where := f"{path}.metadata"):
        given = mapping_at(template, "metadata")
        labels.check_labels(given.get("labels", {}), f"{where}.labels", report)
        labels.check_annotations(given.get("annotations", {}), f"{where}.annotations", report)


def _check_job(job: Json, path: str, report: Report) -> None:
    pod, where = job["template"]["spec"]["template"], f"{path}.template.spec.template"
    _check_metadata(job["template"], f"{path}.template", report)
    _check_metadata(pod, where, report)
    if not mapping_at(pod, "spec").get("containers"):
        report.malformed(f"{where}.spec.containers", "is required")
        return
    check_partial_spec(pod["spec"], f"{where}.spec", report)
    if not report.sound(path):
        return
    if pod["spec"].get("restartPolicy") == "Always":
        report.error(f"{where}.spec.restartPolicy", "must be OnFailure or Never in a Job")
    if not (container := CONTAINERS.get(ancestor := ancestor_of(job))):
        return
    if job.get("replicas", 1) != 1:
        report.error(f"{path}.replicas", f"must be 1 in the job of the step {ancestor}")
    if all(each["name"] != container for each in containers_of(job)):
        message = f"needs a container named {container}, as the job of the step {ancestor}"
        report.error(f"{where}.spec.containers", message)


RUNTIME_SCHEMA = Schema(TrainingRuntime, check_runtime, evolving=True)
CLUSTER_RUNTIME_SCHEMA = Schema(ClusterTrainingRuntime, check_runtime, evolving=True)
