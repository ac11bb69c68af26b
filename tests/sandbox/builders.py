"""Small builders of jobs, pods and nodes."""

from hyperfed.pods import HOSTNAME
from hyperfed_sandbox.standin.kubelet import RUN_SECONDS

GPU = "nvidia.com/gpu"


def pod_spec(gpus=1, **fields):
    resources = {"limits": {"cpu": "1", GPU: str(gpus)}}
    containers = [{"name": "main", "image": "none", "resources": resources}]
    return {"restartPolicy": "Never", "containers": containers, **fields}


def task(name="worker", replicas=2, *, spec=None, marks=None, **fields):
    metadata = {"annotations": {RUN_SECONDS: "inf", **(marks or {})}}
    template = {"metadata": metadata, "spec": spec or pod_spec()}
    return {"name": name, "replicas": replicas, "template": template, **fields}


def vcjob(*tasks, name="j", **spec):
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"tasks": list(tasks) or [task()], **spec},
    }


def node(name, gpus=8, *, labels=None, ready=True, resources=None, **spec):
    allocatable = {"cpu": "96", "memory": "1Ti", "pods": "110", GPU: str(gpus), **(resources or {})}
    return {
        "metadata": {"name": name, "labels": {HOSTNAME: name, **(labels or {})}},
        "spec": spec,
        "status": {
            "allocatable": allocatable,
            "capacity": allocatable,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }
