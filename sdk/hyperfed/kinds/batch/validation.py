"""Models Kubernetes' own Job, and validates it as the API server does."""

from collections.abc import Collection
from typing import Literal

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.selection import LabelSelector, check_label_selector
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import Count, Manifest, Model
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import BATCH_JOB, VCJOB

_GENERATED_LABELS = tuple(
    prefix + name
    for prefix in ("", "batch.kubernetes.io/")
    for name in ("controller-uid", "job-name")
)
_NEED_INDEXES = ("backoffLimitPerIndex", "maxFailedIndexes", "successPolicy")


class BatchJobSpec(Model):
    template: Json
    parallelism: Count | None = None
    completions: Count | None = None
    completion_mode: Literal["NonIndexed", "Indexed"] | None = None
    active_deadline_seconds: Count | None = None
    backoff_limit: Count | None = None
    backoff_limit_per_index: Count | None = None
    max_failed_indexes: Count | None = None
    pod_failure_policy: Json | None = None
    pod_replacement_policy: Literal["TerminatingOrFailed", "Failed"] | None = None
    success_policy: Json | None = None
    selector: LabelSelector | None = None
    manual_selector: bool | None = None
    ttl_seconds_after_finished: Count | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class BatchJob(Manifest):
    api_version: str = BATCH_JOB.api_version
    kind: str = BATCH_JOB.name
    spec: BatchJobSpec


def pods_at_once(spec: Json) -> int:
    parallelism: int = spec.get("parallelism", 1)
    return min(parallelism, spec.get("completions", parallelism))


def _refuse_volcano_job(obj: Json, _: Report) -> None:
    spec = mapping_at(obj, "spec")
    if "tasks" in spec and "template" not in spec:
        hint = f"did you mean apiVersion: {VCJOB.api_version}?"
        raise InvalidError([Problem("a Job of batch/v1 has no tasks", "apiVersion", hint)])


def check_batch_job(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec = mapping_at(obj, "spec")
    if not check_batch_spec(spec, "spec", report):
        return
    _check_selector(obj, report)
    workloads.check_manager(spec, "spec", ("kubernetes.io/job-controller",), report)
    workloads.check_pod_count(pods_at_once(spec), "spec.parallelism", report)
    if spec.get("completionMode") == "Indexed":
        check_derived(obj, [f"-{max(spec.get('completions', 1) - 1, 0)}"], report, dots=False)
    else:
        check_derived(obj, [], report)


def check_batch_spec(
    spec: Json, path: str, report: Report, *, in_set: bool = False, claims: Collection[str] = ()
) -> bool:
    """Check a Job's spec, and return whether its types are right. A JobSet has other defaults."""
    check_template_at(spec, "template", path, report, BatchJobSpec, claims)
    if not report.sound(path):
        return False
    where = f"{path}.template.spec.restartPolicy"
    restart = spec["template"]["spec"].get("restartPolicy") or ("OnFailure" if in_set else "Always")
    if restart == "Always":
        report.error(where, "must be OnFailure or Never in a Job")
    elif "podFailurePolicy" in spec and restart != "Never":
        report.error(where, "must be Never beside a podFailurePolicy")
    if "podFailurePolicy" in spec and spec.get("podReplacementPolicy", "Failed") != "Failed":
        report.error(f"{path}.podReplacementPolicy", "must be Failed beside a podFailurePolicy")
    if spec.get("completionMode", "Indexed" if in_set else "") != "Indexed":
        for field in filter(spec.__contains__, _NEED_INDEXES):
            report.error(f"{path}.{field}", "needs completionMode: Indexed")
    elif "parallelism" in spec and "completions" not in spec:
        message = "is required in an Indexed Job that sets parallelism"
        report.unrunnable(f"{path}.completions", message)
    elif "maxFailedIndexes" in spec and "backoffLimitPerIndex" not in spec:
        report.error(f"{path}.maxFailedIndexes", "needs backoffLimitPerIndex")
    workloads.check_order(spec, "maxFailedIndexes", "completions", path, report)
    if not pods_at_once(spec):
        report.warn(path, "parallelism or completions is 0, so the Job has no pods")
    return True


def _check_selector(obj: Json, report: Report) -> None:
    spec = obj["spec"]
    labels = mapping_at(mapping_at(spec["template"], "metadata"), "labels")
    if spec.get("manualSelector"):
        check_label_selector(spec, labels, "spec", report)
        return
    # A Job that was read from a cluster names its UID there, which any other cluster refuses.
    selector = spec.pop("selector", {})
    own = mapping_at(mapping_at(obj, "metadata"), "labels")
    for key in _GENERATED_LABELS if selector else ():
        for holder in (labels, own, selector.get("matchLabels", {})):
            holder.pop(key, None)
    if any(selector.values()):
        report.error("spec.selector", "needs manualSelector: true", "or leave it out")


SCHEMA = Schema(BatchJob, check_batch_job, prepare=_refuse_volcano_job, evolving=True)
