"""Builds small valid manifests for tests to vary, and asks what is wrong with one."""

import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.manifests import check, load

GPU = "nvidia.com/gpu"


def manifest(kind, name="demo", **fields):
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}, **fields}


def container(gpus=1, **fields):
    resources = {"resources": {"limits": {GPU: gpus}}} if gpus else {}
    return {"name": "main", "image": "train:1", **resources, **fields}


def task(name="worker", replicas=2, gpus=1, pod=None, **fields):
    spec = {"restartPolicy": "Never", "containers": [container(gpus)], **(pod or {})}
    return {"name": name, "replicas": replicas, "template": {"spec": spec}, **fields}


def vcjob(*tasks, name="demo", **spec):
    return manifest(registry.VCJOB, name, spec={"tasks": list(tasks or [task()]), **spec})


def group(*tasks, name="trainer", spec=None, **fields):
    template = {"tasks": list(tasks or [task()]), **(spec or {})}
    return {"name": name, "templateSpec": template, **fields}


def hyperjob(*groups, name="demo", **spec):
    spec = {"replicatedJobs": list(groups or [group()]), **spec}
    return manifest(registry.HYPERJOB, name, spec=spec)


def job_template(name="a", *tasks, **spec):
    return manifest(registry.JOB_TEMPLATE, name, spec={"tasks": list(tasks or [task()]), **spec})


def step(name, *targets, probe=None, **fields):
    depends_on = {"targets": list(targets)} | ({"probe": probe} if probe else {})
    return {"name": name, **({"dependsOn": depends_on} if targets or probe else {}), **fields}


def jobflow(*steps, name="demo", **spec):
    return manifest(registry.JOBFLOW, name, spec={"flows": list(steps or [step("a")]), **spec})


def with_metadata(obj, **fields):
    return obj | {"metadata": obj["metadata"] | fields}


def faults(obj, **options):
    with pytest.raises(InvalidError) as caught:
        check(obj, **options)
    return [str(problem) for problem in caught.value.problems]


def fault(obj, **options):
    [only] = faults(obj, **options)
    return only


def warnings(obj):
    return [str(problem) for problem in check(obj)[1]]


def load_faults(*sources, **options):
    with pytest.raises(InvalidError) as caught:
        load(sources, **options)
    return caught.value.problems
