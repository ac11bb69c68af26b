"""Models Kubeflow's TFJob, PyTorchJob and MPIJob."""

from typing import Literal

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import (
    Count,
    Manifest,
    Model,
    NodeResources,
    Positive,
    Reference,
)
from hyperfed.registry import MPIJOB, PYTORCHJOB, TFJOB

CleanPodPolicy = Literal["None", "Running", "All"]


class ReplicaSpec(Model):
    replicas: Count | None = None
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] | None = None
    template: Json


class SchedulingPolicy(Model):
    min_available: Count | None = None
    min_resources: NodeResources | None = None
    queue: Reference | None = None
    priority_class: Reference | None = None
    schedule_timeout_seconds: Count | None = None


class RunPolicy(Model):
    clean_pod_policy: CleanPodPolicy | None = None
    ttl_seconds_after_finished: Count | None = None
    active_deadline_seconds: Count | None = None
    backoff_limit: Count | None = None
    scheduling_policy: SchedulingPolicy | None = None
    suspend: bool | None = None
    managed_by: str | None = None


class TFJobSpec(Model):
    tf_replica_specs: dict[str, ReplicaSpec]
    run_policy: RunPolicy | None = None
    success_policy: Literal["", "AllWorkers"] | None = None
    enable_dynamic_worker: bool | None = None


class ElasticPolicy(Model):
    min_replicas: Positive | None = None
    max_replicas: Positive | None = None
    max_restarts: Count | None = None
    n_proc_per_node: Positive | None = None
    rdzv_backend: str | None = None
    rdzv_host: str | None = None
    rdzv_port: Count | None = None
    rdzv_id: str | None = None
    rdzv_conf: list[dict[str, str]] | None = None
    standalone: bool | None = None
    metrics: list[Json] | None = None


class PyTorchJobSpec(Model):
    pytorch_replica_specs: dict[str, ReplicaSpec]
    run_policy: RunPolicy | None = None
    nproc_per_node: str | None = None
    elastic_policy: ElasticPolicy | None = None


class MPIJobSpec(Model):
    """The fields of both versions."""

    mpi_replica_specs: dict[str, ReplicaSpec]
    run_policy: RunPolicy | None = None
    slots_per_worker: Count | None = None
    main_container: str | None = None
    clean_pod_policy: CleanPodPolicy | None = None
    run_launcher_as_worker: bool | None = None
    ssh_auth_mount_path: str | None = None
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] | None = None
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] | None = None


class TFJob(Manifest):
    api_version: str = TFJOB.api_version
    kind: str = TFJOB.name
    spec: TFJobSpec


class PyTorchJob(Manifest):
    api_version: str = PYTORCHJOB.api_version
    kind: str = PYTORCHJOB.name
    spec: PyTorchJobSpec


class MPIJob(Manifest):
    api_version: str = MPIJOB.api_version
    kind: str = MPIJOB.name
    spec: MPIJobSpec
