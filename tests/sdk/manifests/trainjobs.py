"""Builds small TrainJobs and training runtimes."""

from hyperfed import registry
from hyperfed.kinds.trainjob.runtimes import ANCESTOR
from tests.sdk.manifests.builders import GPU, manifest


def step(name="node", ancestor="trainer", gpus=0, after=None, **pod):
    """A replicated job. `after` maps those that it waits for to a status."""
    limits = {"cpu": 1} | ({GPU: gpus} if gpus else {})
    container = name if name.endswith("initializer") else "node"
    pod = {"containers": [{"name": container, "image": "a", "resources": {"limits": limits}}]} | pod
    metadata = {"labels": {ANCESTOR: ancestor}} if ancestor else {}
    job = {"name": name, "template": {"metadata": metadata, "spec": {"template": {"spec": pod}}}}
    awaited = [{"name": other, "status": status} for other, status in (after or {}).items()]
    return job | ({"dependsOn": awaited} if awaited else {})


def runtime(*jobs, name="torch", kind=registry.CLUSTER_TRAINING_RUNTIME, nodes=1, **spec):
    template = {"spec": {"replicatedJobs": list(jobs or [step()])}}
    own = {"mlPolicy": {"numNodes": nodes, "torch": {}}, "template": template}
    return manifest(kind, name, spec=own | spec)


def mpi_runtime(as_node, **fields):
    jobs = step("node", ""), step("launcher", after={"node": "Ready"})
    return runtime(*jobs, mlPolicy={"mpi": {"runLauncherAsNode": as_node}}, **fields)


def staged_runtime(pod=None, **fields):
    first = step("model-initializer", "model-initializer", **(pod or {}))
    second = step(gpus=1, after={"model-initializer": "Complete"}, **(pod or {}))
    return runtime(first, second, **fields)


def trainjob(name="job", nodes=None, gpus=None, on="torch", trainer=None, **spec):
    own = dict(trainer or {}) | ({"numNodes": nodes} if nodes else {})
    own |= {"resourcesPerNode": {"limits": {GPU: gpus}}} if gpus else {}
    spec = {"runtimeRef": {"name": on}} | ({"trainer": own} if own else {}) | spec
    return manifest(registry.TRAINJOB, name, spec=spec)


def patching(field, job="node", metadata=None, **pod):
    """The part of a TrainJob's spec that patches one job's pods, in the form of that field."""
    targets, template = {"targetJobs": [{"name": job}]}, {"spec": pod}
    template |= {"metadata": metadata} if metadata else {}
    if field != "runtimePatches":
        return {field: [targets | (pod if field == "podSpecOverrides" else template)]}
    jobs = [{"name": job, "template": {"spec": {"template": template}}}]
    patch = {"template": {"spec": {"replicatedJobs": jobs}}}
    return {field: [{"manager": "example.com/team", "trainingRuntimeSpec": patch}]}
