"""Validates a TrainJob as far as Trainer could without its runtime."""

import re
from collections.abc import Iterator

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.trainjob import patches
from hyperfed.kinds.trainjob.model import TrainJob
from hyperfed.kinds.trainjob.runtimes import CONTAINERS, INITIALIZERS, MAX_JOBS, NODE
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import containers, workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.pod_fields import check_fields, known_fields
from hyperfed.manifests.validation.pod_template import check_partial_spec
from hyperfed.manifests.validation.report import Report, at, did_you_mean
from hyperfed.manifests.validation.schema import Schema

_CONTROLLER = ("trainer.kubeflow.org/trainjob-controller",)
_MOST_RUNTIME_PATCHES = 15
"""Trainer takes 16, and the hub adds one."""
_MOST_PATCH_BYTES = 128 * 1024
_MOST_PATCHES = 256
_POD_PATCH = "template.spec.template.spec"


def check_trainjob(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    if not report.sound("spec"):
        return
    spec = obj["spec"]
    workloads.check_manager(spec, "spec", _CONTROLLER, report)
    _check_trainer(trainer := spec.get("trainer", {}), report)
    names = [f"-{NODE}-0-{trainer.get('numNodes', 1) - 1}-xxxxx"]
    for field, name in INITIALIZERS.items():
        if field in spec.get("initializer", {}):
            _check_variables(spec["initializer"][field], f"spec.initializer.{field}", report)
            names.append(f"-{name}-0-0-xxxxx")
    check_derived(obj, names, report, service=True)
    _check_patches(spec, report)


def _check_variables(holder: Json, path: str, report: Report) -> None:
    container = {"name": NODE, "image": "any", "env": holder.get("env", [])}
    check_fields(container, "Container", path, report)
    if report.sound(path):
        containers.check_container(container, path, report)
        variables = mappings_at(holder, "env", path)
        report.unique((f"{where}.name", variable["name"]) for where, variable in variables)


def _check_trainer(trainer: Json, report: Report) -> None:
    _check_variables(trainer, "spec.trainer", report)
    workloads.check_pod_count(trainer.get("numNodes", 1), "spec.trainer.numNodes", report)
    processes = trainer.get("numProcPerNode", "auto")
    if isinstance(processes, str) and re.fullmatch("[0-9]{1,9}", processes):
        processes = trainer["numProcPerNode"] = int(processes)
    if processes not in ("auto", "cpu", "gpu") and not (type(processes) is int and processes > 0):
        report.error("spec.trainer.numProcPerNode", "must be auto, cpu, gpu or a number above 0")
    resources, path = trainer.get("resourcesPerNode", {}), "spec.trainer.resourcesPerNode"
    check_fields(resources, "ResourceRequirements", path, report)
    if report.sound(path):
        containers.check_resources(resources, path, report)
    if "claims" in resources:
        report.warn(f"{path}.claims", "has no effect: Trainer drops it", "put it in the runtime")


def _pod_patches(spec: Json) -> Iterator[tuple[str, Json]]:
    yield from mappings_at(spec, "podSpecOverrides", "spec")
    for where, override in mappings_at(spec, "podTemplateOverrides", "spec"):
        yield f"{where}.spec", mapping_at(override, "spec")
    for where, patch in mappings_at(spec, "runtimePatches", "spec"):
        jobset = mapping_at(
            mapping_at(mapping_at(patch, "trainingRuntimeSpec"), "template"), "spec"
        )
        jobs = mappings_at(jobset, "replicatedJobs", f"{where}.trainingRuntimeSpec.template.spec")
        for place, job in jobs:
            yield f"{place}.{_POD_PATCH}", patches.pod_spec_of(job.get("template", {}))


def _check_patches(spec: Json, report: Report) -> None:
    first, *others = [field for field in patches.FIELDS if spec.get(field)] or [""]
    for field in others:
        report.error(f"spec.{field}", f"can't stand beside {first}: no release of Trainer has both")
    given = list(mappings_at(spec, "runtimePatches", "spec"))
    report.unique((f"{where}.manager", patch["manager"]) for where, patch in given)
    for where, patch in given:
        if patch["manager"] == patches.MANAGER:
            report.error(f"{where}.manager", "is the hub's own", "remove this patch")
        elif "/" not in patch["manager"].strip("/"):
            report.error(f"{where}.manager", "needs a domain and a name, like example.com/team")
    if len(given) > _MOST_RUNTIME_PATCHES:
        report.error("spec.runtimePatches", f"can have at most {_MOST_RUNTIME_PATCHES} entries")
    if not _within_limits(spec):
        limits = f"{MAX_JOBS} jobs, {_MOST_PATCHES} patches or {_MOST_PATCH_BYTES // 1024} KiB"
        report.error(f"spec.{first}", f"is over the limit of {limits}, counting each target")
        return
    for where, pod in _pod_patches(spec):
        _check_pod_patch(pod, where, report)


def _within_limits(spec: Json) -> bool:
    size, jobs = 0, set()
    for count, (name, patch) in enumerate(patches.listed(spec), 1):
        size += len(orjson.dumps(patch))
        jobs.add(name)
        if size > _MOST_PATCH_BYTES or count > _MOST_PATCHES or len(jobs) > MAX_JOBS:
            return False
    return True


def _check_pod_patch(given: Json, path: str, report: Report) -> None:
    pod = {field: value for field, value in given.items() if field != "targetJobs"}
    _refuse_others(pod, patches.POD_FIELDS, path, report)
    for field in ("initContainers", "containers"):
        for where, container in mappings_at(pod, field, path):
            _refuse_others(container, patches.CONTAINER_FIELDS, where, report)
            filled = field == "containers" and container.get("name") in CONTAINERS.values()
            if filled and container.get("env"):
                hint = "set them under spec.trainer or spec.initializer"
                report.error(f"{where}.env", "can't be patched in this container", hint)
    check_partial_spec(pod, path, report)
    given.update(pod)


def _refuse_others(patch: Json, known: Json, path: str, report: Report) -> None:
    for field in (field for field in patch if field not in known):
        real = field in known_fields("PodSpec") or field in known_fields("Container")
        hint = "set it in the runtime" if real else did_you_mean(field, known)
        report.error(at(path, field), "is not a field that a TrainJob can patch", hint)


SCHEMA = Schema(TrainJob, check_trainjob, evolving=True)
