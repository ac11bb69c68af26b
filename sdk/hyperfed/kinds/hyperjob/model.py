"""Models Volcano's HyperJob."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed.kinds.vcjob.model import VCJobSpec
from hyperfed.manifests.validation.fields import Count, DnsLabel, Manifest, Model, Positive
from hyperfed.registry import HYPERJOB


class SplitPolicy(Model):
    mode: Literal["static", "auto"]
    accelerators: Positive | None = None
    accelerator_type: str | None = None


class ReplicatedJob(Model):
    name: DnsLabel
    template_spec: VCJobSpec
    replicas: Count | None = None
    cluster_names: list[DnsLabel] | None = None
    split_policy: SplitPolicy | None = None


class HyperJobSpec(Model):
    replicated_jobs: Annotated[list[ReplicatedJob], Field(min_length=1)]
    min_available: Count | None = None
    max_domains: Positive | None = None
    plugins: dict[str, list[str]] | None = None


class HyperJob(Manifest):
    api_version: str = HYPERJOB.api_version
    kind: str = HYPERJOB.name
    spec: HyperJobSpec
