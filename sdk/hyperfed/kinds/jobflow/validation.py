"""Validates a JobFlow or a JobTemplate on its own. `hyperfed.flows.review` checks them together."""

from graphlib import CycleError, TopologicalSorter

from hyperfed.flows.flow import Step, read_step
from hyperfed.jsontypes import Json
from hyperfed.kinds.jobflow.model import JobFlow, JobTemplate
from hyperfed.kinds.jobflow.patch_rules import check_patch
from hyperfed.kinds.vcjob.validation import check_job_spec, warn_of_partial_gang
from hyperfed.manifests.parsing.limits import MAX_STEPS
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.annotations import path_of
from hyperfed.manifests.validation.metadata import given_name
from hyperfed.manifests.validation.names import MAX_LABEL
from hyperfed.manifests.validation.report import Report, show
from hyperfed.manifests.validation.schema import Schema

_SHORTEST_POD = "-t-0"
_CYCLE_SHOWN = 20


def check_job_template(obj: Json, report: Report) -> None:
    if "suspend" in workloads.check_annotations(obj, report).given:
        report.error(path_of("suspend"), "a template runs nothing itself", "suspend the flow")
    _check_own_name(obj, report)
    spec = mapping_at(obj, "spec")
    if check_job_spec(spec, "spec", report):
        warn_of_partial_gang(spec, "spec", report)
        pods = sum(task.get("replicas", 0) for task in spec["tasks"])
        workloads.check_pod_count(pods, "spec.tasks", report)


def check_jobflow(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    named = _check_own_name(obj, report)
    written = list(mappings_at(mapping_at(obj, "spec"), "flows", "spec"))
    if len(written) > MAX_STEPS:
        message = f"{len(written):,} steps are over the limit of {MAX_STEPS:,} for a flow"
        report.error("spec.flows", message)
        return
    names = [(f"{p}.name", item["name"]) for p, item in written if report.sound(f"{p}.name")]
    report.unique(names)
    known = dict.fromkeys(name for _, name in names)
    steps: dict[str, Step] = {}
    for path, item in written:
        if "patch" in item and report.sound(f"{path}.patch"):
            check_patch(item["patch"], f"{path}.patch", report)
        if report.sound(path):
            steps[path] = step = read_step(item)
            _check_step(item, step, path, known, report)
            if named:
                _check_derived_names(obj, step, path, report)
    _check_graph(steps, report, whole=len(steps) == len(written) == len(known))


def _check_own_name(obj: Json, report: Report) -> bool:
    path, name = given_name(obj)
    if not report.sound(path) or not report.sound("metadata.namespace"):
        return False
    return _check_label(obj, name, path, report)


def _check_label(obj: Json, name: str, path: str, report: Report) -> bool:
    label = f"{obj['metadata']['namespace']}.{name}"
    if len(label) > MAX_LABEL:
        message = f"makes the label {show(label)} of its jobs longer than {MAX_LABEL} characters"
        report.error(path, message)
    return len(label) <= MAX_LABEL


def _check_derived_names(obj: Json, step: Step, path: str, report: Report) -> None:
    """The template, which may come later, decides how much longer a pod's name gets."""
    job = f"{given_name(obj)[1]}-{step.name}"
    if len(job + _SHORTEST_POD) > MAX_LABEL:
        message = f"the job {show(job)} would have pod names longer than {MAX_LABEL}"
        report.error(f"{path}.name", message, "shorten the name of the flow or of the step")
    else:
        field = "name" if step.template == step.name else "template"
        _check_label(obj, step.template, f"{path}.{field}", report)


def _check_step(item: Json, step: Step, path: str, known: dict[str, None], report: Report) -> None:
    depends_on = item.get("dependsOn", {})
    for index, target in enumerate(depends_on.get("targets", ())):
        if target not in known:
            report.among(f"{path}.dependsOn.targets[{index}]", target, known, "step")
    if not step.targets and any(depends_on.get("probe", {}).values()):
        message = "has no effect without targets: the step starts at once"
        report.warn(f"{path}.dependsOn.probe", message)
    if step.when == "Failed" and not step.targets:
        report.error(f"{path}.when", "Failed needs dependsOn.targets, or the step could never run")
    if step.when != "Succeeded" and step.probes:
        message = f"can't stand beside when: {step.when}, which waits for the targets to end"
        report.error(f"{path}.dependsOn.probe", message)
    if step.same_cluster_as:
        report.among(f"{path}.sameClusterAs", step.same_cluster_as, known, "step")
        if step.cluster_names:
            report.error(f"{path}.clusterNames", "can't stand beside sameClusterAs")
    if (step.split_policy or {}).get("mode") == "auto" and step.replicas != 1:
        hint = "the hub picks the number of children; use static to set it yourself"
        report.error(f"{path}.replicas", "must be 1 when splitPolicy.mode is auto", hint)


def _check_graph(steps: dict[str, Step], report: Report, *, whole: bool) -> None:
    graph = {step.name: step.targets for step in steps.values()}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = next(path for path, step in steps.items() if step.name == cycle[0])
        shown = cycle if len(cycle) <= _CYCLE_SHOWN else [*cycle[:_CYCLE_SHOWN], "...", cycle[0]]
        message = f"the steps wait for each other in a cycle: {' -> '.join(shown)}"
        report.error(f"{path}.dependsOn.targets", message)
        return
    followers = {path: step for path, step in steps.items() if step.same_cluster_as in graph}
    if not whole or not followers:
        return
    bit = {name: 1 << index for index, name in enumerate(order)}
    before = dict.fromkeys(order, 0)
    for name in order:
        for target in graph.get(name, ()):
            before[name] |= before[target] | bit[target]
    for path, step in followers.items():
        if not before[step.name] & bit[step.same_cluster_as]:
            message = f"{show(step.same_cluster_as)} doesn't run before {show(step.name)}"
            report.error(f"{path}.sameClusterAs", message, "add it to dependsOn.targets")


JOBFLOW_SCHEMA = Schema(JobFlow, check_jobflow)
JOB_TEMPLATE_SCHEMA = Schema(JobTemplate, check_job_template)
