"""Models and validates Karmada's PropagationPolicy and ClusterPropagationPolicy."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.selection import (
    ClusterAffinity,
    ResourceSelector,
    check_affinity,
    check_resource_selectors,
)
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import labels, names
from hyperfed.manifests.validation.fields import (
    Count,
    Int32,
    LabelKey,
    Manifest,
    Model,
    Positive,
    Text,
    blank_or,
)
from hyperfed.manifests.validation.report import Report
from hyperfed.registry import CLUSTER_PROPAGATION_POLICY, PROPAGATION_POLICY

# These fields have no effect. Each has the values that need no warning, and what happens instead.
_IDLE: dict[str, tuple[tuple[object, ...], str]] = {
    "association": ((), "dependencies always travel with a job"),
    "propagateDeps": ((True,), "dependencies always travel with a job"),
    "schedulerName": (("", "default-scheduler"), "the hub has one scheduler"),
    "schedulePriority": ((), "a job's priorityClassName orders the queue"),
    "preemption": ((), ""),
    "activationPreference": ((), ""),
    "conflictResolution": (("Abort",), "a member's own object is never overwritten"),
}


class NamedAffinity(ClusterAffinity):
    affinity_name: Annotated[LabelKey, Field(max_length=32)]


class AffinityTerm(NamedAffinity):
    overflow_affinities: list[NamedAffinity] | None = None


class Toleration(Model):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None
    toleration_seconds: int | None = None


class SpreadConstraint(Model):
    spread_by_field: Literal["cluster", "region", "zone", "provider"] | None = None
    spread_by_label: Annotated[str, blank_or(names.label_key)] | None = None
    min_groups: Count | None = None
    max_groups: Count | None = None


class StaticWeight(Model):
    target_cluster: ClusterAffinity
    weight: Annotated[int, Field(ge=1)]


class WeightPreference(Model):
    static_weight_list: list[StaticWeight] | None = None
    dynamic_weight: Literal["AvailableReplicas"] | None = None


class ReplicaScheduling(Model):
    replica_scheduling_type: Literal["Duplicated", "Divided"] | None = None
    replica_division_preference: Literal["Aggregated", "Weighted"] | None = None
    weight_preference: WeightPreference | None = None


class WorkloadGroup(Model):
    group_by_label_key: LabelKey


class WorkloadAffinity(Model):
    affinity: WorkloadGroup | None = None
    anti_affinity: WorkloadGroup | None = None


class Placement(Model):
    cluster_affinity: ClusterAffinity | None = None
    cluster_affinities: list[AffinityTerm] | None = None
    cluster_tolerations: list[Toleration] | None = None
    spread_constraints: list[SpreadConstraint] | None = None
    replica_scheduling: ReplicaScheduling | None = None
    workload_affinity: WorkloadAffinity | None = None


class PreservationRule(Model):
    alias_label_name: LabelKey
    json_path: Text


class StatePreservation(Model):
    rules: list[PreservationRule]


class DecisionConditions(Model):
    toleration_seconds: Count | None = None


class ApplicationFailover(Model):
    decision_conditions: DecisionConditions
    purge_mode: Literal["Directly", "Gracefully", "Never", "Immediately", "Graciously"] | None = (
        None
    )
    grace_period_seconds: Positive | None = None
    state_preservation: StatePreservation | None = None


class ClusterFailover(Model):
    purge_mode: Literal["Directly", "Gracefully"] | None = None
    state_preservation: StatePreservation | None = None


class Failover(Model):
    application: ApplicationFailover | None = None
    cluster: ClusterFailover | None = None


class SuspendedClusters(Model):
    cluster_names: list[str] | None = None


class Suspension(Model):
    dispatching: bool | None = None
    dispatching_on_clusters: SuspendedClusters | None = None


class SchedulePriority(Model):
    priority_class_source: Literal["KubePriorityClass"]
    priority_class_name: Text


class PropagationSpec(Model):
    resource_selectors: Annotated[list[ResourceSelector], Field(min_length=1)]
    placement: Placement | None = None
    priority: Int32 | None = None
    suspension: Suspension | None = None
    dependent_overrides: list[str] | None = None
    propagate_deps: bool | None = None
    association: bool | None = None
    failover: Failover | None = None
    scheduler_name: str | None = None
    schedule_priority: SchedulePriority | None = None
    preemption: Literal["Always", "Never"] | None = None
    activation_preference: Literal["Lazy"] | None = None
    conflict_resolution: Literal["Abort", "Overwrite"] | None = None
    preserve_resources_on_deletion: bool | None = None


class PropagationPolicy(Manifest):
    api_version: str = PROPAGATION_POLICY.api_version
    kind: str = PROPAGATION_POLICY.name
    spec: PropagationSpec


class ClusterPropagationPolicy(Manifest):
    api_version: str = CLUSTER_PROPAGATION_POLICY.api_version
    kind: str = CLUSTER_PROPAGATION_POLICY.name
    spec: PropagationSpec


def check_propagation_policy(obj: Json, report: Report) -> None:
    spec = mapping_at(obj, "spec")
    check_resource_selectors(obj, report)
    if "placement" in spec and report.sound("spec.placement"):
        _check_placement(spec["placement"], "spec.placement", report)
    if report.sound("spec.failover") and "application" in spec.get("failover", ()):
        _check_failover(spec, report)
    if not report.sound("spec"):
        return
    if spec.get("preserveResourcesOnDeletion"):
        why = "deleting a job deletes its children"
        report.error_unless_stored("spec.preserveResourcesOnDeletion", "can't be honoured", why)
    for field, (harmless, hint) in _IDLE.items():
        if field in spec and spec[field] not in harmless:
            report.warn(f"spec.{field}", "has no effect", hint)
    for path, why in _idle_in_failover(spec.get("failover", {})):
        report.warn(f"spec.failover.{path}", "has no effect", why)
    if spec.get("preemption") == "Always":
        for path, selector in mappings_at(spec, "resourceSelectors", "spec"):
            if not selector.get("name"):
                report.error(f"{path}.name", "is required when preemption is Always")
    suspension = spec.get("suspension", {})
    named = suspension.get("dispatchingOnClusters", {}).get("clusterNames")
    if suspension.get("dispatching") and named:
        report.error("spec.suspension", "takes dispatching or dispatchingOnClusters, not both")


def _idle_in_failover(failover: Json) -> Iterator[tuple[str, str]]:
    for kind in ("application", "cluster"):
        rules = failover.get(kind, {})
        if "statePreservation" in rules:
            yield f"{kind}.statePreservation", "pods get HYPERFED_ATTEMPT instead"
        kept = kind == "application" and rules.get("purgeMode") in ("Gracefully", "Graciously")
        for field in ("purgeMode",) * kept + ("gracePeriodSeconds",):
            if field in rules:
                yield f"{kind}.{field}", "the old copy is always removed as soon as it can be"


def _check_failover(spec: Json, report: Report) -> None:
    application = spec["failover"]["application"]
    if spec.get("propagateDeps") is not True:
        report.error("spec.failover.application", "needs propagateDeps: true")
    if application.get("purgeMode") == "Never":
        why = "a recycled child is deleted; `hyperfed logs` keeps its failure"
        report.error_unless_stored(
            "spec.failover.application.purgeMode", "Never can't be honoured", why
        )
    graceful = application.get("purgeMode") in (None, "Gracefully", "Graciously")
    if "gracePeriodSeconds" in application and not graceful:
        report.error("spec.failover.application.gracePeriodSeconds", "needs purgeMode: Gracefully")


def _check_placement(placement: Json, path: str, report: Report) -> None:
    if "clusterAffinity" in placement and placement.get("clusterAffinities"):
        report.error(f"{path}.clusterAffinities", "can't stand beside clusterAffinity")
    check_affinity(placement.get("clusterAffinity", {}), f"{path}.clusterAffinity", report)
    scheduling = placement.get("replicaScheduling", {})
    _check_terms(list(mappings_at(placement, "clusterAffinities", path)), scheduling, report)
    for where, toleration in mappings_at(placement, "clusterTolerations", path):
        labels.check_toleration(toleration, where, report)
    _check_spread(list(mappings_at(placement, "spreadConstraints", path)), report)
    weights, outer = scheduling.get("weightPreference", {}), f"{path}.replicaScheduling"
    for where, item in mappings_at(weights, "staticWeightList", f"{outer}.weightPreference"):
        check_affinity(item["targetCluster"], f"{where}.targetCluster", report)
    if placement.get("workloadAffinity"):
        hint = "name the clusters, or make the jobs one HyperJob with maxDomains or spread"
        report.error_unless_stored(f"{path}.workloadAffinity", "can't be honoured", hint)


def _check_terms(terms: list[tuple[str, Json]], scheduling: Json, report: Report) -> None:
    by_capacity = scheduling.get("replicaSchedulingType") != "Duplicated" and (
        scheduling.get("replicaDivisionPreference") == "Aggregated"
        or "dynamicWeight" in scheduling.get("weightPreference", ())
    )
    report.unique((f"{path}.affinityName", term["affinityName"]) for path, term in terms)
    for path, term in terms:
        tiers = [(path, term), *mappings_at(term, "overflowAffinities", path)]
        for where, tier in tiers:
            check_affinity(tier, where, report)
        report.unique((f"{where}.affinityName", tier["affinityName"]) for where, tier in tiers)
        if len(tiers) > 1 and not by_capacity:
            message = "needs replicas that are Divided, as Aggregated or by dynamicWeight"
            report.error(f"{path}.overflowAffinities", message)


def _check_spread(constraints: list[tuple[str, Json]], report: Report) -> None:
    for path, item in constraints:
        if "spreadByField" in item and item.get("spreadByLabel"):
            report.error(path, "takes spreadByField or spreadByLabel, not both")
        if 0 < item.get("maxGroups", 0) < item.get("minGroups", 0):
            report.error(f"{path}.maxGroups", f"is below the {item['minGroups']} of minGroups")
    report.unique(
        (f"{path}.spreadByField", item.get("spreadByField", "cluster"))
        for path, item in constraints
        if not item.get("spreadByLabel")
    )
