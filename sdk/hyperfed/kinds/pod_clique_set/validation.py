"""Models Grove's PodCliqueSet, and validates it as its webhook does."""

from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.kinds.vcjob.model import Duration
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.fields import (
    Annotations,
    Count,
    DnsLabel,
    Labels,
    Manifest,
    Model,
    Positive,
    Reference,
)
from hyperfed.manifests.validation.pod_template import check_pod_spec
from hyperfed.manifests.validation.report import Report, show
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import POD_CLIQUE_SET

_PATH = "spec.template"
_NAMES_TOGETHER = 45
"""Grove's limit on the names of the set, a scaling group and a clique."""


class AutoScaling(Model):
    max_replicas: Positive
    min_replicas: Count | None = None
    metrics: list[Json] | None = None


class CliqueSpec(Model):
    role_name: str
    pod_spec: Json
    replicas: Count | None = None
    min_available: Positive | None = None
    starts_after: list[str] | None = None
    auto_scaling_config: AutoScaling | None = None


class Clique(Model):
    name: DnsLabel
    spec: CliqueSpec
    labels: Labels | None = None
    annotations: Annotations | None = None
    topology_constraint: Json | None = None


class ScalingGroup(Model):
    name: DnsLabel
    clique_names: Annotated[list[str], Field(min_length=1)]
    replicas: Count | None = None
    min_available: Positive | None = None
    scale_config: AutoScaling | None = None
    topology_constraint: Json | None = None


class PodCliqueSetTemplate(Model):
    cliques: Annotated[list[Clique], Field(min_length=1)]
    pod_clique_scaling_groups: list[ScalingGroup] | None = None
    clique_startup_type: (
        Literal[
            "CliqueStartupTypeAnyOrder", "CliqueStartupTypeInOrder", "CliqueStartupTypeExplicit"
        ]
        | None
    ) = None
    priority_class_name: Reference | None = None
    termination_delay: Duration | None = None
    headless_service_config: Json | None = None
    topology_constraint: Json | None = None


class PodCliqueSetSpec(Model):
    template: PodCliqueSetTemplate
    replicas: Count | None = None
    update_strategy: Json | None = None


class PodCliqueSet(Manifest):
    api_version: str = POD_CLIQUE_SET.api_version
    kind: str = POD_CLIQUE_SET.name
    spec: PodCliqueSetSpec


def check_pod_clique_set(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec, sound = mapping_at(obj, "spec"), report.sound("spec")
    template = mapping_at(spec, "template")
    cliques = list(mappings_at(template, "cliques", _PATH))
    for where, clique in cliques:
        if isinstance(pod := mapping_at(clique, "spec").get("podSpec"), dict):
            check_pod_spec(pod, f"{where}.spec.podSpec", report)
    if not sound:
        return
    report.unique((f"{where}.name", clique["name"]) for where, clique in cliques)
    report.unique((f"{where}.spec.roleName", c["spec"]["roleName"]) for where, c in cliques)
    for where, clique in cliques:
        _check_scale(clique["spec"], "autoScalingConfig", f"{where}.spec", report)
    _check_startup(cliques, report)
    groups = _groups(template, [clique["name"] for _, clique in cliques], report)
    pods, longest = 0, 0
    for _, clique in cliques:
        group = groups.get(clique["name"], {})
        pods += (clique["spec"].get("replicas") or 1) * group.get("replicas", 1)
        longest = max(longest, len(clique["name"] + group.get("name", "")))
    workloads.check_pod_count(pods * spec.get("replicas", 1), "spec", report)
    check_derived(obj, [], report, service=True, most=_NAMES_TOGETHER - longest)


def _check_scale(owner: Json, field: str, path: str, report: Report) -> None:
    counts = owner | {"replicas": owner.get("replicas") or 1}
    workloads.check_order(counts, "minAvailable", "replicas", path, report)
    if field in owner:
        bounds = {"minReplicas": counts["replicas"]} | owner[field]
        workloads.check_order(bounds, "minReplicas", "maxReplicas", f"{path}.{field}", report)


def _check_startup(cliques: list[tuple[str, Json]], report: Report) -> None:
    graph = {clique["name"]: clique["spec"].get("startsAfter", []) for _, clique in cliques}
    for where, clique in cliques:
        for index, name in enumerate(clique["spec"].get("startsAfter", ())):
            report.among(f"{where}.spec.startsAfter[{index}]", name, graph, "clique")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = show(" -> ".join(error.args[1][::-1]))
        report.error(f"{_PATH}.cliques", f"startsAfter forms a cycle: {cycle}")


def _groups(template: Json, cliques: list[str], report: Report) -> dict[str, Json]:
    """Check the scaling groups, and return the one of each clique that has one."""
    groups = list(mappings_at(template, "podCliqueScalingGroups", _PATH))
    report.unique((f"{where}.name", group["name"]) for where, group in groups)
    members = [
        (f"{where}.cliqueNames[{index}]", name, group)
        for where, group in groups
        for index, name in enumerate(group["cliqueNames"])
    ]
    report.unique((where, name) for where, name, _ in members)
    known = dict.fromkeys(cliques)
    for where, name, _ in members:
        report.among(where, name, known, "clique")
    for where, group in groups:
        _check_scale(group, "scaleConfig", where, report)
    return {name: group for _, name, group in members}


SCHEMA = Schema(PodCliqueSet, check_pod_clique_set, evolving=True)
