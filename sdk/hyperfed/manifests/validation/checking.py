"""Check and normalise one object. Nothing here changes its input."""

from collections.abc import Callable, Sequence
from typing import Any

import orjson

from hyperfed import marks, registry
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.batch import validation
from hyperfed.kinds.hyperjob.model import HyperJob
from hyperfed.kinds.hyperjob.validation import check_hyperjob
from hyperfed.kinds.jobflow import model as jobflow
from hyperfed.kinds.jobflow import validation as jobflow_rules
from hyperfed.kinds.jobset import validation as jobset
from hyperfed.kinds.kubeflow import model as kubeflow
from hyperfed.kinds.kubeflow.validation import check_kubeflow
from hyperfed.kinds.leader_worker_set import validation as leader_worker_set
from hyperfed.kinds.pod_clique_set import validation as pod_clique_set
from hyperfed.kinds.ray import validation as ray
from hyperfed.kinds.vcjob.model import VCJob
from hyperfed.kinds.vcjob.validation import check_vcjob
from hyperfed.manifests.objects import defined, dependencies, overrides, propagation
from hyperfed.manifests.objects.cluster import Cluster, check_cluster
from hyperfed.manifests.objects.queue import Queue, check_queue
from hyperfed.manifests.parsing import limits
from hyperfed.manifests.parsing.plain import check_size, mapping_at, plain_copy
from hyperfed.manifests.validation import metadata
from hyperfed.manifests.validation.fields import Manifest
from hyperfed.manifests.validation.report import Report, wrong_type
from hyperfed.manifests.validation.structure import validate
from hyperfed.manifests.validation.workloads import check_annotations

# Rules run even after a model has found faults, and read only what `Report.sound` vouches for.
_KINDS: dict[registry.Kind, tuple[type[Manifest], Callable[[Json, Report], None] | None]] = {
    registry.HYPERJOB: (HyperJob, check_hyperjob),
    registry.VCJOB: (VCJob, check_vcjob),
    registry.TFJOB: (kubeflow.TFJob, check_kubeflow),
    registry.PYTORCHJOB: (kubeflow.PyTorchJob, check_kubeflow),
    registry.MPIJOB: (kubeflow.MPIJob, check_kubeflow),
    registry.BATCH_JOB: (validation.BatchJob, validation.check_batch_job),
    registry.JOBSET: (jobset.JobSet, jobset.check_jobset),
    registry.RAYCLUSTER: (ray.RayCluster, ray.check_ray_cluster),
    registry.RAYJOB: (ray.RayJob, ray.check_ray_job),
    registry.LEADER_WORKER_SET: (
        leader_worker_set.LeaderWorkerSet,
        leader_worker_set.check_leader_worker_set,
    ),
    registry.POD_CLIQUE_SET: (pod_clique_set.PodCliqueSet, pod_clique_set.check_pod_clique_set),
    registry.JOBFLOW: (jobflow.JobFlow, jobflow_rules.check_jobflow),
    registry.JOB_TEMPLATE: (jobflow.JobTemplate, jobflow_rules.check_job_template),
    registry.CLUSTER: (Cluster, check_cluster),
    registry.CONFIG_MAP: (dependencies.ConfigMap, dependencies.check_config_map),
    registry.SECRET: (dependencies.Secret, dependencies.check_secret),
    registry.SERVICE_ACCOUNT: (dependencies.ServiceAccount, None),
    registry.NAMESPACE: (dependencies.Namespace, None),
    registry.QUEUE: (Queue, check_queue),
    registry.PRIORITY_CLASS: (dependencies.PriorityClass, dependencies.check_priority_class),
    registry.PROPAGATION_POLICY: (
        propagation.PropagationPolicy,
        propagation.check_propagation_policy,
    ),
    registry.CLUSTER_PROPAGATION_POLICY: (
        propagation.ClusterPropagationPolicy,
        propagation.check_propagation_policy,
    ),
    registry.OVERRIDE_POLICY: (overrides.OverridePolicy, overrides.check_override_policy),
    registry.CLUSTER_OVERRIDE_POLICY: (
        overrides.ClusterOverridePolicy,
        overrides.check_override_policy,
    ),
    **dict.fromkeys(registry.DEFINITIONS, (defined.DefinitionManifest, defined.check_definition)),
}
_EVOLVING = (
    registry.BATCH_JOB,
    registry.JOBSET,
    registry.RAYCLUSTER,
    registry.RAYJOB,
    registry.LEADER_WORKER_SET,
    registry.POD_CLIQUE_SET,
)
_WITH_PATCHES = (registry.OVERRIDE_POLICY.name, registry.CLUSTER_OVERRIDE_POLICY.name)


def model_of(kind: registry.Kind) -> type[Manifest]:
    return _KINDS[kind][0]


def check(
    obj: Json,
    *,
    namespace: str | None = None,
    definitions: Sequence[Json] = (),
    for_tree: bool = False,
    stored: Json | None = None,
) -> tuple[Json, list[Problem]]:
    """Return a normalised copy and its warnings. Raises InvalidError with all its faults.

    `definitions` are checked Karta definitions. A workload of their kinds gets its outline.
    `for_tree` only warns of what can be counted but not run, such as half a GPU.
    `stored` is the hub's copy, whose spec stays valid for as long as it isn't edited.
    """
    patches = isinstance(obj, dict) and obj.get("kind") in _WITH_PATCHES
    obj = plain_copy(obj, verbatim="value" if patches else None)
    # An outline that came with the object would pass for a definition.
    mapping_at(mapping_at(obj, "metadata"), "annotations").pop(marks.OUTLINE, None)
    if registry.is_foreign(obj) and (definition := defined.definition_for(obj, definitions)):
        report = _check_envelope(obj, namespace, for_tree=for_tree)
        defined.outline(obj, definition, report)
        return _outcome(obj, report)
    if registry.is_foreign(obj):
        defined.refuse_near_miss(obj, definitions)
    kind = registry.kind_of(obj)
    if kind is registry.BATCH_JOB:
        validation.refuse_volcanos(obj)
    model, rules = _KINDS[kind]
    report = Report(for_tree=for_tree)
    metadata.clean(obj, kind, namespace, report)
    if kind in registry.DEFINITIONS:
        defined.name_if_nameless(obj)
    if kind is registry.SECRET:
        dependencies.screen_secret(obj, report)
    validate(model, obj, report, evolving=kind in _EVOLVING)
    metadata.check_metadata(obj, kind, report)
    if rules:
        rules(obj, report)
    if stored and report.errors == report.unless_stored and obj.get("spec") == stored.get("spec"):
        report.errors, report.warnings = [], [*report.errors, *report.warnings]
    return _outcome(obj, report)


def check_again(obj: Json, before: Json) -> Json:
    """Check an edit of a checked object. A defined kind keeps its outline, so no jq runs."""
    if not registry.kind_of(before).defined:
        return check(obj, stored=before)[0]
    obj = plain_copy(obj)
    if obj | {"metadata": None} != before | {"metadata": None}:
        message = f"a patch can change only the labels and annotations of a {before['kind']}"
        raise InvalidError([Problem(message, hint="apply the whole object")])
    report = _check_envelope(obj, None)
    check_annotations(obj, report)
    if not report.errors:
        outline = before["metadata"]["annotations"][marks.OUTLINE]
        obj["metadata"].setdefault("annotations", {})[marks.OUTLINE] = outline
    return _outcome(obj, report)[0]


def _check_envelope(obj: Json, namespace: str | None, *, for_tree: bool = False) -> Report:
    """What an object of a defined kind has in common with any other."""
    kind, report = registry.defined_kind(obj["apiVersion"], obj["kind"]), Report(for_tree=for_tree)
    metadata.clean(obj, kind, namespace, report)
    validate(Manifest, {key: obj[key] for key in ("apiVersion", "kind", "metadata")}, report)
    metadata.check_metadata(obj, kind, report)
    if not isinstance(obj.get("spec", {}), dict):
        report.malformed("spec", *wrong_type("a mapping", obj["spec"]))
    return report


def _outcome(obj: Json, report: Report) -> tuple[Json, list[Problem]]:
    if report.errors:
        raise InvalidError(report.errors)
    # Normalising can add bytes, and the result must pass when it is checked again.
    check_size(obj)
    return obj, report.warnings


def check_json(data: bytes, *, namespace: str | None = None) -> tuple[Json, list[Problem]]:
    """`check` for untrusted JSON, which may itself have no more bytes than an object."""
    return check(parse_json(data), namespace=namespace)


def parse_json(data: bytes) -> Any:
    if len(data) > limits.MAX_OBJECT_BYTES:
        raise InvalidError(limits.OBJECT_TOO_LARGE)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        deep = "depth" in error.msg or "recursion" in error.msg
        raise InvalidError(limits.TOO_DEEP if deep else f"invalid JSON: {error}") from None
