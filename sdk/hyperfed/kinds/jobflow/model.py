"""Models Volcano's JobTemplate and JobFlow."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.hyperjob.model import SplitPolicy
from hyperfed.kinds.vcjob.model import Task, VCJobSpec, Volume
from hyperfed.manifests.parsing.limits import MAX_CHILDREN, MAX_ROUNDS
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.fields import (
    Count,
    DnsLabel,
    DnsSubdomain,
    Manifest,
    Model,
    blank_or,
    obeys,
)
from hyperfed.manifests.validation.report import not_among, show
from hyperfed.registry import JOB_TEMPLATE, JOBFLOW

_PHASES = ("Pending", "Running", "Succeeded", "Completed", "Failed")


def _phase(text: str) -> str:
    return "" if text.capitalize() in _PHASES else not_among(text, _PHASES)


def _url_path(text: str) -> str:
    if "://" in text.partition("?")[0]:
        return "must be a path such as /healthz: a probe goes only to the target's pods"
    fine = re.fullmatch(r"[!-~]{0,2000}", text)
    return "" if fine else "may have up to 2,000 ASCII characters, and no space"


def _header_name(text: str) -> str:
    return "" if re.fullmatch("[-A-Za-z0-9]{1,200}", text) else f"{show(text)} is no header name"


def _header_value(text: str) -> str:
    fine = re.fullmatch(r"[ -~]{0,4000}", text)
    return "" if fine else "may have up to 4,000 ASCII characters, on one line"


TaskName = Annotated[str, blank_or(names.dns_label)]
Port = Annotated[int, Field(ge=1, le=65535)]
Directive = Annotated[Literal["delete"] | None, Field(alias="$patch")]


class HttpHeader(Model):
    name: Annotated[str, obeys(_header_name)]
    value: Annotated[str, obeys(_header_value)]


class HttpProbe(Model):
    task_name: TaskName | None = None
    path: Annotated[str, obeys(_url_path)] | None = None
    port: Port | None = None
    http_header: HttpHeader | None = None


class TcpProbe(Model):
    task_name: TaskName | None = None
    port: Port


class StatusProbe(Model):
    task_name: TaskName | None = None
    phase: Annotated[str, obeys(_phase)]


class StepProbes(Model):
    http_get_list: list[HttpProbe] | None = None
    tcp_socket_list: list[TcpProbe] | None = None
    task_status_list: list[StatusProbe] | None = None


class StepDependsOn(Model):
    targets: list[str] | None = None
    probe: StepProbes | None = None
    strategy: Literal["all"] | None = None


class TaskPatch(Task):
    template: Json | None = None  # type: ignore[assignment]
    directive: Directive = None


class VolumePatch(Volume):
    directive: Directive = None


class JobSpecPatch(VCJobSpec):
    tasks: list[TaskPatch] | None = None  # type: ignore[assignment]
    volumes: list[VolumePatch] | None = None  # type: ignore[assignment]


class StepPatch(Model):
    job_spec: JobSpecPatch | None = None
    spec: JobSpecPatch | None = None


class StepRepeat(Model):
    count: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    until: Literal["Succeeded"] | None = None


def _count_alone(value: object) -> object:
    if not isinstance(value, int | dict | StepRepeat):
        raise ValueError("must be a count, or a mapping such as {until: Succeeded, count: 5}")
    return {"count": value} if isinstance(value, int) else value


class FlowStep(Model):
    name: DnsSubdomain
    template: DnsSubdomain | None = None
    depends_on: StepDependsOn | None = None
    patch: StepPatch | None = None
    when: Literal["Succeeded", "Failed", "Always"] | None = None
    retries: Annotated[Count, Field(le=MAX_ROUNDS)] | None = None
    repeat: Annotated[StepRepeat, BeforeValidator(_count_alone)] | None = None
    same_cluster_as: DnsSubdomain | None = None
    replicas: Annotated[int, Field(ge=1, le=MAX_CHILDREN)] | None = None
    cluster_names: list[DnsLabel] | None = None
    split_policy: SplitPolicy | None = None


class JobFlowSpec(Model):
    flows: Annotated[list[FlowStep], Field(min_length=1)]
    job_retain_policy: Literal["retain", "delete"] | None = None


class JobFlow(Manifest):
    api_version: str = JOBFLOW.api_version
    kind: str = JOBFLOW.name
    spec: JobFlowSpec


class JobTemplate(Manifest):
    api_version: str = JOB_TEMPLATE.api_version
    kind: str = JOB_TEMPLATE.name
    spec: VCJobSpec
