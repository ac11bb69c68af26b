"""Models Kubeflow's TrainJob and its runtimes, with the fields of Trainer v2.0 to v2.3."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.jobset.validation import JobSetSpec
from hyperfed.manifests.validation.fields import (
    Annotations,
    Count,
    DnsLabel,
    DnsSubdomain,
    Labels,
    Manifest,
    Model,
    Positive,
    Text,
)
from hyperfed.registry import CLUSTER_TRAINING_RUNTIME, TRAINING_RUNTIME, TRAINJOB


class RuntimeRef(Model):
    name: DnsSubdomain
    api_group: Literal["trainer.kubeflow.org"] | None = None
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] | None = None


class Trainer(Model):
    image: Text | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Json] | None = None
    num_nodes: Positive | None = None
    resources_per_node: Json | None = None
    num_proc_per_node: Any = None


class SecretRef(Model):
    name: DnsSubdomain


class Initializer(Model):
    storage_uri: str | None = None
    env: list[Json] | None = None
    secret_ref: SecretRef | None = None


class Initializers(Model):
    dataset: Initializer | None = None
    model: Initializer | None = None


class TemplateMetadata(Model):
    labels: Labels | None = None
    annotations: Annotations | None = None


class PodPatch(Model):
    metadata: TemplateMetadata | None = None
    spec: Json | None = None


class TargetJob(Model):
    name: DnsLabel


class PodSpecOverride(Model):
    target_jobs: Annotated[list[TargetJob], Field(min_length=1)]
    service_account_name: str | None = None
    node_selector: Json | None = None
    tolerations: list[Json] | None = None
    volumes: list[Json] | None = None
    init_containers: list[Json] | None = None
    containers: list[Json] | None = None
    scheduling_gates: list[Json] | None = None


class PodTemplateOverride(PodPatch):
    target_jobs: Annotated[list[TargetJob], Field(min_length=1)]


class JobSpecPatch(Model):
    template: PodPatch | None = None


class JobPatch(Model):
    metadata: TemplateMetadata | None = None
    spec: JobSpecPatch | None = None


class ReplicatedJobPatch(TargetJob):
    template: JobPatch | None = None


class JobSetSpecPatch(Model):
    replicated_jobs: list[ReplicatedJobPatch] | None = None


class JobSetPatch(Model):
    metadata: TemplateMetadata | None = None
    spec: JobSetSpecPatch | None = None


class RuntimeSpecPatch(Model):
    template: JobSetPatch | None = None


class RuntimePatch(Model):
    manager: Text
    time: str | None = None
    training_runtime_spec: RuntimeSpecPatch | None = None


class TrainJobSpec(TemplateMetadata):
    runtime_ref: RuntimeRef
    trainer: Trainer | None = None
    initializer: Initializers | None = None
    pod_spec_overrides: list[PodSpecOverride] | None = None
    pod_template_overrides: list[PodTemplateOverride] | None = None
    runtime_patches: list[RuntimePatch] | None = None
    suspend: bool | None = None
    active_deadline_seconds: Positive | None = None
    managed_by: (
        Literal["trainer.kubeflow.org/trainjob-controller", "kueue.x-k8s.io/multikueue"] | None
    ) = None


class TrainJob(Manifest):
    api_version: str = TRAINJOB.api_version
    kind: str = TRAINJOB.name
    spec: TrainJobSpec


class MpiPolicy(Model):
    num_proc_per_node: Positive | None = None
    mpi_implementation: str | None = None
    ssh_auth_mount_path: str | None = None
    run_launcher_as_node: bool | None = None


class MlPolicy(Model):
    num_nodes: Positive | None = None
    torch: Json | None = None
    mpi: MpiPolicy | None = None
    jax: Json | None = None
    xgboost: Json | None = None
    flux: Json | None = None


class CoschedulingPolicy(Model):
    schedule_timeout_seconds: Count | None = None


class NetworkTopology(Model):
    mode: Literal["hard", "soft"] | None = None
    highest_tier_allowed: Count


class VolcanoPolicy(Model):
    network_topology: NetworkTopology | None = None


class PodGroupPolicy(Model):
    coscheduling: CoschedulingPolicy | None = None
    volcano: VolcanoPolicy | None = None


class JobSetTemplate(Model):
    metadata: Json | None = None
    spec: JobSetSpec


class RuntimeSpec(Model):
    template: JobSetTemplate
    ml_policy: MlPolicy | None = None
    pod_group_policy: PodGroupPolicy | None = None


class TrainingRuntime(Manifest):
    api_version: str = TRAINING_RUNTIME.api_version
    kind: str = TRAINING_RUNTIME.name
    spec: RuntimeSpec


class ClusterTrainingRuntime(TrainingRuntime):
    kind: str = CLUSTER_TRAINING_RUNTIME.name
