"""Builds the workload that runs one step of a flow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hyperfed import manifests, marks
from hyperfed.errors import InvalidError, Problem
from hyperfed.flows.flow import Flow, Step
from hyperfed.flows.patching import JOB, Merger
from hyperfed.flows.probe import Probe, write_probes
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.annotations import PREFIX
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.workloads import task_name
from hyperfed.registry import HYPERJOB, VCJOB

GROUP = "part"
"""The name of the replicatedJob in a step that runs as a HyperJob."""

_GROUP_PATH = "spec.replicatedJobs[0]"


def render_step(flow: Flow, step: Step, template: Json, *, clusters: Sequence[str] = ()) -> Json:
    """Return a checked VCJob or HyperJob, without a UID. `template` is a checked JobTemplate.

    `clusters` are those of the step that `sameClusterAs` names. Raises InvalidError, with paths
    inside the step, if the patch and the template make no valid job together.
    """
    return render_with_warnings(flow, step, template, clusters)[0]


def render_with_warnings(
    flow: Flow, step: Step, template: Json, clusters: Sequence[str] = ()
) -> tuple[Json, list[Problem]]:
    merger = Merger(Report())
    into = f"{_GROUP_PATH}.templateSpec" if step.splits else "spec"
    spec = merger.merge(template["spec"], step.patch, JOB, into, "patch")
    if merger.report.errors:
        raise InvalidError(merger.report.errors)
    origins = merger.origins if step.patch else {}
    try:
        obj, warnings = manifests.check(_workload(flow, step, template, spec, clusters))
    except InvalidError as error:
        raise InvalidError([_traced(p, into, origins) for p in error.problems]) from None
    wanted = (p for name in flow.dependents[step.name] for p in flow.steps[name].probes)
    if probes := probes_of(obj, wanted):
        obj["metadata"]["annotations"][marks.PROBES] = write_probes(probes)
    return obj, [_traced(warning, into, origins) for warning in warnings]


def probes_of(workload: Json, probes: Iterable[Probe]) -> list[Probe]:
    """Return the probes that apply to a step's workload, because it has their task."""
    names = task_names(workload)
    return [probe for probe in probes if not probe.task or probe.task in names]


def task_names(workload: Json) -> list[str]:
    spec = workload["spec"]
    tasks = (spec if "tasks" in spec else spec["replicatedJobs"][0]["templateSpec"])["tasks"]
    return [task_name(task, index) for index, task in enumerate(tasks)]


def _workload(flow: Flow, step: Step, template: Json, spec: Json, clusters: Sequence[str]) -> Json:
    labels = {
        marks.FLOW: f"{flow.namespace}.{flow.name}",
        marks.FLOW_TEMPLATE: f"{flow.namespace}.{step.template}",
    }
    given = {**flow.annotations, **template["metadata"].get("annotations", {})}
    options = {key: value for key, value in given.items() if key.startswith(PREFIX)}
    options.pop(PREFIX + "suspend", None)
    inherited = options.pop(PREFIX + "cluster-names", "")
    names = list(clusters or step.cluster_names or inherited.replace(",", " ").split())
    kind = VCJOB
    if step.splits:
        group = {"name": GROUP, "replicas": step.replicas, "templateSpec": spec}
        group |= {"splitPolicy": step.split_policy, "clusterNames": names or None}
        kind, spec = HYPERJOB, {"replicatedJobs": [group]}
    elif names:
        options[PREFIX + "cluster-names"] = ",".join(names)
    metadata = {"name": flow.job_name(step.name), "namespace": flow.namespace}
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": metadata | {"labels": labels, "annotations": labels | options},
        "spec": spec,
    }


def _traced(problem: Problem, spec_path: str, origins: dict[str, str]) -> Problem:
    """Move a problem of the workload to the part of the step that comes closest to its cause."""
    path = problem.path
    if path == "metadata.name":
        return replace(problem, path="name", message=f"the name of its job {problem.message}")
    if path.startswith(_GROUP_PATH) and not path.startswith(spec_path):
        return replace(problem, path=path.removeprefix(_GROUP_PATH).lstrip("."))
    stem = path
    while stem and stem not in origins:
        stem = stem[: max(stem.rfind("."), stem.rfind("["), 0)]
    if stem and stem == path:
        return replace(problem, path=origins[stem])
    inside = path.removeprefix(spec_path).lstrip(".")
    message = f"{inside}: {problem.message}" if inside else problem.message
    return replace(problem, path=origins.get(stem, ""), message=message)
