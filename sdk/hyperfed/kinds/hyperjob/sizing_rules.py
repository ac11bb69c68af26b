"""Validates a HyperJob with the annotation `gpus`, which leaves its pods' number to the hub."""

import re

from hyperfed.jsontypes import Json
from hyperfed.kinds.gpu_size import USUAL_NODE_GPUS, usual_size
from hyperfed.kinds.hyperjob.plugins import Torch
from hyperfed.kinds.hyperjob.sizing import per_gpu
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation.annotations import PREFIX, Options, path_of
from hyperfed.manifests.validation.report import Report, at
from hyperfed.quantity import accelerators_among, is_accelerator
from hyperfed.sharing.cards import GPU

_WITH = f"with {PREFIX}gpus"
_HUB_DECIDES = "the hub picks the pods and their clusters"
_CLASHES = {
    "gpu-types": "name the types in it instead, as in H100:16,A100:16",
    "claimed-gpus": "that is the job's total already",
    "elastic": "the job gets exactly one of those totals",
}
_PER_GPU = {"cpu": "cpus-per-gpu", "memory": "memory-per-gpu"}
_PROCESSES = re.compile(r"--nproc[-_]per[-_]node[= ]+\d+")


def check_sizing(spec: Json, options: Options, torch: Torch | None, report: Report) -> None:
    """Check the spec, and give its task one replica if it has no number."""
    for name, hint in _CLASHES.items():
        if name in options.given and (name != "elastic" or options.elastic):
            report.error(path_of(name), f"can't be used {_WITH}", hint)
    if not report.sound("spec"):
        return
    groups = spec["replicatedJobs"]
    tasks = [task for group in groups for task in group["templateSpec"]["tasks"]]
    if len(tasks) != 1:
        message = f"needs one replicatedJob with one task, and this job has {len(tasks)} tasks"
        report.error(path_of("gpus"), message, "remove it, and give each task its own GPUs")
        return
    group, task, path = groups[0], tasks[0], "spec.replicatedJobs[0]"
    task_path = f"{path}.templateSpec.tasks[0]"
    task.setdefault("replicas", 1)
    for where, owner in ((path, group), (task_path, task)):
        if owner.get("replicas", 1) != 1:
            report.error(f"{where}.replicas", f"must be 1 {_WITH}", _HUB_DECIDES)
    for where, owner, field in (
        (path, group, "splitPolicy"),
        (f"{path}.templateSpec", group["templateSpec"], "minSuccess"),
        (task_path, task, "partitionPolicy"),
    ):
        if field in owner:
            report.error(f"{where}.{field}", f"can't be used {_WITH}", _HUB_DECIDES)
    if spec.get("plugins"):
        _warn_of_single_gpus(options, report)
    if torch and torch.nproc_per_node.isdigit():
        _warn_of_processes("spec.plugins.pytorch", report)
    _check_pod(task["template"], f"{task_path}.template", options, report)


def _warn_of_single_gpus(options: Options, report: Report) -> None:
    for total in options.gpus:
        if total.gpus > 1 and usual_size(total, distributed=True).per_pod == 1:
            message = f"{total.gpus} GPUs divide only into pods of 1 on nodes of {USUAL_NODE_GPUS}"
            report.warn(path_of("gpus"), message, f"a multiple of {USUAL_NODE_GPUS} trains faster")


def _warn_of_processes(path: str, report: Report) -> None:
    message = "fixes --nproc-per-node, though the hub picks the GPUs of each pod"
    report.warn(path, message, "without it, torchrun starts one process for each GPU")


def _check_pod(template: Json, path: str, options: Options, report: Report) -> None:
    if not report.sound(path):
        return
    pod, path = mapping_at(template, "spec"), f"{path}.spec"
    containers = list(mappings_at(pod, "containers", path))
    for where, container in (*containers, *mappings_at(pod, "initContainers", path)):
        for name in filter(_is_gpu, _resources(container)):
            message = f"can't be set {_WITH}, which is the job's total"
            report.error(at(f"{where}.resources", name), message, "remove one of the two")
    for where, container in containers[:1]:
        for name in sorted(per_gpu(options).keys() & _resources(container).keys()):
            message = f"can't be set with {PREFIX}{_PER_GPU[name]}"
            report.error(at(f"{where}.resources", name), message, "remove one of the two")
        words = (*container.get("command", ()), *container.get("args", ()))
        if _PROCESSES.search(" ".join(map(str, words))):
            _warn_of_processes(where, report)
    if pod.get("resourceClaims"):
        report.warn(f"{path}.resourceClaims", f"any GPUs in them come on top of {PREFIX}gpus")


def _resources(container: Json) -> Json:
    resources = mapping_at(container, "resources")
    return mapping_at(resources, "limits") | mapping_at(resources, "requests")


def _is_gpu(resource: str) -> bool:
    """Beside a known accelerator, a device of an unknown name doesn't count as one."""
    known = resource in accelerators_among((GPU, resource))
    return known or ("gpu" in resource and is_accelerator(resource))
