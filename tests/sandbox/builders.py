"""Builds small jobs, pods and nodes."""

from hyperfed.pods import HOSTNAME
from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS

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


def role(replicas=1, *, scheduler="default-scheduler", metadata=None, **fields):
    """One replica type of a Kubeflow job."""
    metadata = metadata or {}
    marks = {"annotations": {RUN_SECONDS: "inf", **metadata.get("annotations", {})}}
    template = {"metadata": metadata | marks, "spec": pod_spec(schedulerName=scheduler)}
    return {"replicas": replicas, "template": template, **fields}


def training_job(kind, roles, name="j", **spec):
    flavour = FLAVOURS[kind]
    for entry in roles.values():
        entry["template"]["spec"]["containers"][0]["name"] = flavour.container or "main"
    header = {"apiVersion": "kubeflow.org/v1", "kind": kind, "metadata": {"name": name}}
    return header | {"spec": {flavour.field: roles, **spec}}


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
