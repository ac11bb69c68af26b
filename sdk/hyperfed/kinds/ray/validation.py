"""Models KubeRay's RayCluster and RayJob, and validates them as its operator does."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.ray.adapter import CLUSTER_KEY
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import names, workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import INT32_MAX, Count, Manifest, Model, Text
from hyperfed.manifests.validation.pod_fields import check_fields
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.report import Report, at, wrong_type
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import RAYCLUSTER, RAYJOB

_LONGEST_CLUSTER_NAME = 53
_LONGEST_JOB_NAME = 47
_OPERATOR = ("ray.io/kuberay-operator",)


class _RayGroup(Model):
    template: Json
    ray_start_params: dict[str, str] | None = None
    resources: dict[str, str] | None = None
    labels: dict[str, str] | None = None


class HeadGroup(_RayGroup):
    service_type: str | None = None
    head_service: Json | None = None
    enable_ingress: bool | None = None


class WorkerGroup(_RayGroup):
    group_name: Text
    replicas: Count | None = None
    min_replicas: Count | None = None
    max_replicas: Count | None = None
    num_of_hosts: Count | None = None
    idle_timeout_seconds: Count | None = None
    scale_strategy: Json | None = None
    suspend: bool | None = None


class RayClusterSpec(Model):
    head_group_spec: HeadGroup
    worker_group_specs: list[WorkerGroup] | None = None
    ray_version: str | None = None
    enable_in_tree_autoscaling: bool | None = None
    autoscaler_options: Json | None = None
    auth_options: Json | None = None
    gcs_fault_tolerance_options: Json | None = None
    head_service_annotations: dict[str, str] | None = None
    upgrade_strategy: Json | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class RayJobSpec(Model):
    ray_cluster_spec: RayClusterSpec | None = None
    cluster_selector: dict[str, str] | None = None
    entrypoint: str | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_resources: str | None = None
    runtime_env_yaml: Annotated[str | None, Field(alias="runtimeEnvYAML")] = None
    job_id: str | None = None
    metadata: dict[str, str] | None = None
    submission_mode: Literal["K8sJobMode", "HTTPMode", "InteractiveMode", "SidecarMode"] | None = (
        None
    )
    submitter_pod_template: Json | None = None
    submitter_config: Json | None = None
    shutdown_after_job_finishes: bool | None = None
    deletion_strategy: Json | None = None
    ttl_seconds_after_finished: Count | None = None
    active_deadline_seconds: Count | None = None
    backoff_limit: Count | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class RayCluster(Manifest):
    api_version: str = RAYCLUSTER.api_version
    kind: str = RAYCLUSTER.name
    spec: RayClusterSpec


class RayJob(Manifest):
    api_version: str = RAYJOB.api_version
    kind: str = RAYJOB.name
    spec: RayJobSpec


def check_ray_cluster(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    _check_cluster(mapping_at(obj, "spec"), "spec", report)
    check_derived(obj, [], report, service=True, most=_LONGEST_CLUSTER_NAME)


def check_ray_job(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec, sound = mapping_at(obj, "spec"), report.sound("spec")
    if "rayClusterSpec" in spec:
        _check_cluster(mapping_at(spec, "rayClusterSpec"), "spec.rayClusterSpec", report)
    check_template_at(spec, "submitterPodTemplate", "spec", report, RayJobSpec)
    check_derived(obj, [], report, service=True, most=_LONGEST_JOB_NAME)
    if not sound:
        return
    workloads.check_manager(spec, "spec", _OPERATOR, report)
    if spec.get("clusterSelector"):
        _check_selecting(spec, report)
    elif "rayClusterSpec" not in spec:
        report.error("spec.rayClusterSpec", "is required", "or name one under clusterSelector")
    if spec.get("ttlSecondsAfterFinished") and not spec.get("shutdownAfterJobFinishes"):
        report.error("spec.ttlSecondsAfterFinished", "needs shutdownAfterJobFinishes: true")


def _check_selecting(spec: Json, report: Report) -> None:
    selector, path = spec["clusterSelector"], "spec.clusterSelector"
    if name := selector.get(CLUSTER_KEY):
        report.expect(at(path, CLUSTER_KEY), names.dns_subdomain(name))
    else:
        report.error(path, f"needs the name of a RayCluster under {CLUSTER_KEY}")
    for key in (key for key in selector if key != CLUSTER_KEY):
        report.warn(at(path, key), f"has no effect: KubeRay reads only {CLUSTER_KEY}")
    if "rayClusterSpec" in spec:
        report.warn("spec.rayClusterSpec", "has no effect beside clusterSelector")
    if spec.get("submissionMode") == "SidecarMode":
        report.error("spec.submissionMode", "can't be SidecarMode beside clusterSelector")
    if spec.get("backoffLimit"):
        report.error("spec.backoffLimit", "must be 0 beside clusterSelector")


def _added_volumes(cluster: Json, group: Json, *, head: bool) -> list[str]:
    """Return the volumes that KubeRay adds to the pods of a group."""
    pod = mapping_at(mapping_at(group, "template"), "spec")
    _, first = next(iter(mappings_at(pod, "containers", "")), ("", {}))
    paths = [mount.get("mountPath") for _, mount in mappings_at(first, "volumeMounts", "")]
    own_store = "plasma-directory" in mapping_at(group, "rayStartParams")
    autoscaler = head and cluster.get("enableInTreeAutoscaling")
    added = {
        "shared-mem": "/dev/shm" not in paths and not own_store,
        "ray-logs": autoscaler or "historyServerOptions" in cluster,
        "ray-token": mapping_at(cluster, "authOptions").get("enableK8sTokenAuth"),
        "ray-tls": "tlsOptions" in cluster,
        "gcs-storage": head and "gcsFaultToleranceOptions" in cluster,
    }
    return [name for name, is_added in added.items() if is_added]


def _check_cluster(spec: Json, path: str, report: Report) -> None:
    sound, groups = report.sound(path), list(mappings_at(spec, "workerGroupSpecs", path))
    head = mapping_at(spec, "headGroupSpec")
    added = _added_volumes(spec, head, head=True)
    check_template_at(head, "template", f"{path}.headGroupSpec", report, HeadGroup, added)
    for where, group in groups:
        added = _added_volumes(spec, group, head=False)
        check_template_at(group, "template", where, report, WorkerGroup, added)
    resources = mapping_at(spec, "autoscalerOptions").get("resources", {})
    where = f"{path}.autoscalerOptions.resources"
    if isinstance(resources, dict):
        check_fields(resources, "ResourceRequirements", where, report)
    else:
        report.malformed(where, *wrong_type("a mapping", resources))
    if not sound:
        return
    workloads.check_manager(spec, path, _OPERATOR, report)
    report.unique((f"{where}.groupName", group["groupName"]) for where, group in groups)
    pods = 1
    for where, group in groups:
        workloads.check_order(group, "minReplicas", "maxReplicas", where, report)
        wanted = max(group.get("replicas", 0), group.get("minReplicas", 0))
        wanted = min(wanted, group.get("maxReplicas", INT32_MAX))
        if wanted != group.get("replicas", wanted):
            message = f"is outside minReplicas and maxReplicas, so it counts as {wanted}"
            report.warn(f"{where}.replicas", message)
        pods += wanted * group.get("numOfHosts", 1)
    workloads.check_pod_count(pods, f"{path}.workerGroupSpecs", report)


RAYCLUSTER_SCHEMA = Schema(RayCluster, check_ray_cluster, evolving=True)
RAYJOB_SCHEMA = Schema(RayJob, check_ray_job, evolving=True)
