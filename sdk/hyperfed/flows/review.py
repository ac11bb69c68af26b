"""Validates a flow together with those of its templates that are available."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import orjson

from hyperfed.errors import InvalidError, Problem
from hyperfed.flows.flow import Flow, Step, read_flow
from hyperfed.flows.rendering import render_with_warnings, task_names
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation.derived_names import Child, check_names
from hyperfed.manifests.validation.report import Report, did_you_mean, show
from hyperfed.registry import JOB_TEMPLATE

Templates = Mapping[tuple[str, str], Json]
"""Checked JobTemplates, by namespace and name."""


def templates_among(objects: Iterable[Json]) -> Templates:
    return {
        (obj["metadata"]["namespace"], obj["metadata"].get("name", "")): obj
        for obj in objects
        if (obj["apiVersion"], obj["kind"]) == (JOB_TEMPLATE.api_version, JOB_TEMPLATE.name)
    }


def review_flow(obj: Json, templates: Templates) -> tuple[list[Problem], list[Problem]]:
    """Return the faults and warnings of a checked JobFlow's steps, with their patches applied."""
    flow, report = read_flow(obj), Report()
    written = list(mappings_at(obj["spec"], "flows", "spec"))
    elsewhere = {name: namespace for namespace, name in templates}
    tasks: dict[str, list[str]] = {}
    passed: dict[bytes, list[str]] = {}
    try:
        for path, item in written:
            step = flow.steps[item["name"]]
            if template := templates.get((flow.namespace, step.template)):
                form = _form(step)
                if names := passed.get(form) or _check_step(flow, item, template, path, report):
                    passed[form] = tasks[step.name] = names
            elif namespace := elsewhere.pop(step.template, None):
                message = (
                    f"needs the template {show(step.template)} in the namespace "
                    f"{flow.namespace}, but the one given here is in {namespace}"
                )
                report.warn(path, message, f"-n {flow.namespace} fills in a missing namespace")
        for path, item in written:
            _check_probes(flow.steps[item["name"]], item, tasks, path, report)
    except InvalidError as error:
        return list(error.problems), report.warnings
    return report.errors, report.warnings


def _form(step: Step) -> bytes:
    """Return a key that is equal for steps that pass or fail in the same way."""
    name = len(step.name), "." in step.name
    return orjson.dumps([name, step.template, step.patch, step.replicas, step.split_policy])


def _check_step(flow: Flow, item: Json, template: Json, path: str, report: Report) -> list[str]:
    """Check one step, and return the names of its tasks if it is valid."""
    step = flow.steps[item["name"]]
    if not step.patch and not step.splits and _name_fits(flow.job_name(step.name), template):
        return task_names(template)

    def placed(problem: Problem) -> tuple[str, str, str]:
        inner = problem.path
        if inner.startswith("patch"):
            inner = f"patch.{next(iter(item['patch']))}{inner.removeprefix('patch')}"
        return f"{path}.{inner}".rstrip("."), problem.message, problem.hint

    try:
        workload, warnings = render_with_warnings(flow, step, template)
    except InvalidError as error:
        for problem in error.problems:
            report.error(*placed(problem))
        return []
    if warnings and (step.patch or step.splits):
        # The template's own warnings are reported for the template.
        bare = replace(step, patch={}, replicas=1, split_policy=None)
        known = [p.message for p in render_with_warnings(flow, bare, template)[1]]
        for warning in warnings:
            if not any(text.endswith(warning.message) for text in known):
                report.warn(*placed(warning))
    return task_names(workload)


def _name_fits(name: str, template: Json) -> bool:
    """Check the name, which is all that can be wrong with a step that has no patch."""
    spec, report = template["spec"], Report()
    pods = [task.get("replicas", 0) for task in spec["tasks"]]
    check_names({"metadata": {"name": name}}, [Child("", spec, pods)], report)
    return not report.errors


def _check_probes(
    step: Step, item: Json, tasks: Mapping[str, list[str]], path: str, report: Report
) -> None:
    if not step.probes or not all(target in tasks for target in step.targets):
        return
    known = dict.fromkeys(task for target in step.targets for task in tasks[target])
    probes = item["dependsOn"]["probe"]
    for field in probes:
        for where, probe in mappings_at(probes, field, f"{path}.dependsOn.probe"):
            if (task := probe.get("taskName")) and task not in known:
                hint = did_you_mean(task, known) or f"they have {', '.join(list(known)[:10])}"
                report.error(f"{where}.taskName", f"no target has a task {show(task)}", hint)
