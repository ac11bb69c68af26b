"""Models Volcano's Job."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.annotations import parse_duration
from hyperfed.manifests.validation.fields import (
    Count,
    Int32,
    Manifest,
    Model,
    Positive,
    Reference,
    Text,
    blank_or,
    obeys,
)
from hyperfed.registry import VCJOB


def _duration(text: str) -> str:
    try:
        parse_duration(text)
    except ValueError as error:
        return str(error)
    return ""


Duration = Annotated[str, obeys(_duration)]
Event = Literal[
    "*", "PodPending", "PodFailed", "PodEvicted", "TaskCompleted", "TaskFailed", "Unknown",
    "JobUpdated",
]  # fmt: skip
Action = Literal[
    "AbortJob", "CompleteJob", "RestartJob", "RestartPartition", "RestartPod", "RestartTask",
    "ResumeJob", "TerminateJob",
]  # fmt: skip


class LifecyclePolicy(Model):
    action: Action
    event: Event | None = None
    events: list[Event] | None = None
    exit_code: Int32 | None = None
    timeout: Duration | None = None


class NetworkTopology(Model):
    mode: Literal["hard", "soft"] | None = None
    highest_tier_allowed: Count | None = None
    highest_tier_name: Annotated[str, Field(max_length=names.MAX_SUBDOMAIN)] | None = None


class PartitionPolicy(Model):
    total_partitions: Positive
    partition_size: Positive
    min_partitions: Count | None = None
    network_topology: NetworkTopology | None = None


class DependsOn(Model):
    name: list[str] | None = None
    iteration: str | None = None


class Task(Model):
    name: Annotated[str, blank_or(names.dns_label)] | None = None
    replicas: Count | None = None
    min_available: Count | None = None
    max_retry: Count | None = None
    template: Json
    policies: list[LifecyclePolicy] | None = None
    depends_on: DependsOn | None = None
    partition_policy: PartitionPolicy | None = None
    topology_policy: Literal["none", "best-effort", "restricted", "single-numa-node"] | None = None


class Volume(Model):
    mount_path: Text
    volume_claim_name: Reference | None = None
    volume_claim: Json | None = None


class VCJobSpec(Model):
    tasks: Annotated[list[Task], Field(min_length=1)]
    min_available: Count | None = None
    min_success: Positive | None = None
    max_retry: Count | None = None
    queue: Reference | None = None
    priority_class_name: Reference | None = None
    scheduler_name: Annotated[Reference, Field(max_length=names.MAX_LABEL)] | None = None
    plugins: dict[str, list[str]] | None = None
    policies: list[LifecyclePolicy] | None = None
    volumes: list[Volume] | None = None
    network_topology: NetworkTopology | None = None
    running_estimate: Duration | None = None
    ttl_seconds_after_finished: Count | None = None


class VCJob(Manifest):
    api_version: str = VCJOB.api_version
    kind: str = VCJOB.name
    spec: VCJobSpec
