"""Builds the pods and the PodGroup of a VCJob."""

import copy
from collections import Counter

from hyperfed.jsontypes import Json
from hyperfed.pods import pod_requests
from hyperfed.quantity import format_quantity
from hyperfed_sandbox.standin.objects import GROUP_NAME, TASK, annotations
from hyperfed_sandbox.standin.volcano import job_volumes, plugins
from hyperfed_sandbox.standin.volcano.vcjob import INDEX, PARTITION, VERSION, Job, Task


def new_pod(job: Job, task: Task, index: int) -> Json:
    name = job.pod_name(task, index)
    given = task.template.get("metadata") or {}
    marks = {
        "volcano.sh/job-name": job.name,
        "volcano.sh/queue-name": job.queue,
        TASK: task.name,
        INDEX: str(index),
    }
    labels = marks | {"volcano.sh/job-namespace": job.namespace}
    if size := (task.spec.get("partitionPolicy") or {}).get("partitionSize"):
        labels[PARTITION] = str(index // size)
    marks |= {
        GROUP_NAME: job.group_name,
        VERSION: str(job.version),
        "volcano.sh/job-retry-count": str(job.retries),
        "volcano.sh/template-uid": f"{job.name}-{task.name}",
    }
    spec = copy.deepcopy(task.template.get("spec") or {})
    for field in ("schedulerName", "priorityClassName"):
        if not spec.get(field) and job.spec.get(field):
            spec[field] = job.spec[field]
    job_volumes.mount(job, spec)
    plugins.extend_pod(job, spec, name, index)
    metadata = job.child_metadata(name) | {
        "labels": (given.get("labels") or {}) | labels,
        "annotations": (given.get("annotations") or {}) | marks,
    }
    return {"metadata": metadata, "spec": spec}


def new_group(job: Job) -> Json:
    copied = {
        "labels": job.obj["metadata"].get("labels") or {},
        "annotations": annotations(job.obj),
    }
    return {"metadata": job.child_metadata(job.group_name) | copied, "spec": group_spec(job)}


def group_spec(job: Job) -> Json:
    spec = {
        "minMember": job.min_available,
        "minTaskMember": {task.name: task.min_available for task in job.tasks},
        "minResources": _min_resources(job),
        "queue": job.queue,
    }
    if priority := job.spec.get("priorityClassName"):
        spec["priorityClassName"] = priority
    return spec


def _min_resources(job: Job) -> dict[str, str]:
    total: Counter[str] = Counter()
    left = job.min_available
    floors = sum(task.min_available for task in job.tasks)
    portions = [(task, task.replicas) for task in job.tasks]
    if left >= floors:
        portions = [(task, task.min_available) for task in job.tasks]
        portions += [(task, task.replicas - task.min_available) for task in job.tasks]
    for task, available in portions:
        count = min(available, left)
        left -= count
        total += Counter({name: n * count for name, n in _quota_usage(task).items()})
    return {name: format_quantity(n, name.rpartition(".")[2]) for name, n in total.items()}


def _quota_usage(task: Task) -> dict[str, int]:
    """One pod, in a ResourceQuota's terms. As in Volcano, a limit doesn't imply a request here."""
    usage: dict[str, int] = {}
    for name, amount in _total(task, "requests").items():
        usage |= {name: amount, ("count/pods" if name == "pods" else f"requests.{name}"): amount}
    limits = _total(task, "limits")
    return usage | {f"limits.{name}": limits[name] for name in ("cpu", "memory") if name in limits}


def _total(task: Task, side: str) -> dict[str, int]:
    spec = task.template.get("spec") or {}
    return pod_requests(
        {
            part: [
                container | {"resources": {side: (container.get("resources") or {}).get(side)}}
                for container in spec.get(part) or ()
            ]
            for part in ("containers", "initContainers")
        }
    )
