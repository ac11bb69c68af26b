"""Builds workloads, and definitions of a made-up kind."""

from hyperfed import registry
from hyperfed.manifests import check
from hyperfed.trees import build_tree, read_definition
from tests.sdk.manifests.builders import GPU, manifest

STATUS = {
    "phaseDefinition": {"path": ".status.phase"},
    "statusMappings": {"running": [{"byPhase": "Up"}], "completed": [{"byPhase": "Done"}]},
}


def pod(gpus=None, name="main", **spec):
    resources = {"resources": {"limits": {GPU: gpus}}} if gpus else {}
    return {"spec": {"containers": [{"name": name, "image": "train:1", **resources}], **spec}}


def component(name, owner="trainer", **fields):
    """Its pods are described at `.spec.NAME`."""
    scale = {f"{key}Path": f".spec.{name}.{key}" for key in ("replicas", "minReplicas")}
    return {
        "name": name,
        "ownerRef": owner,
        "specDefinition": {"podTemplateSpecPath": f".spec.{name}.template"},
        "scaleDefinition": scale,
        **fields,
    }


def karta(*children, generation=registry.KARTA, **root):
    kind = {"group": "example.com", "version": "v1", "kind": "Trainer"}
    root = {"name": "trainer", "kind": kind, "statusDefinition": STATUS, **root}
    structure = {"rootComponent": root, "childComponents": list(children)}
    return manifest(generation, "trainers", spec={"structureDefinition": structure})


def trainer(**spec):
    metadata = {"name": "demo", "namespace": "default"}
    return {"apiVersion": "example.com/v1", "kind": "Trainer", "metadata": metadata, "spec": spec}


def tree_of(obj, definition=None):
    """As JSON."""
    if definition:
        return build_tree(obj, read_definition(definition)).to_json()
    return build_tree(check(obj, for_tree=True)[0]).to_json()


def totals(node, resource=GPU):
    """The least and most pods, then the least and most of the resource."""
    amounts = (node["resources"][end] for end in ("min", "max"))
    return *node["pods"].values(), *(a if a is None else a.get(resource, "0") for a in amounts)


def pytorch_job(master=0.25, worker=0.5):
    roles = {
        "Master": {"replicas": 1, "template": pod(master, "pytorch")},
        "Worker": {"replicas": 2, "template": pod(worker, "pytorch")},
    }
    return manifest(registry.PYTORCHJOB, spec={"pytorchReplicaSpecs": roles})


def ray_cluster():
    groups = [
        {"groupName": "gpu", "replicas": 2, "minReplicas": 1, "maxReplicas": 4, "template": pod(8)},
        {"groupName": "cpu", "replicas": 3, "template": pod()},
    ]
    spec = {"headGroupSpec": {"template": pod()}, "workerGroupSpecs": groups}
    return manifest(registry.RAYCLUSTER, spec=spec)


def leader_worker_set():
    group = {"size": 4, "leaderTemplate": pod(1), "workerTemplate": pod(2)}
    return manifest(registry.LEADER_WORKER_SET, spec={"replicas": 3, "leaderWorkerTemplate": group})


def job_spec(parallelism, gpus=None):
    return {"parallelism": parallelism, "template": pod(gpus, restartPolicy="Never")}


def jobset():
    jobs = [
        {"name": "driver", "replicas": 1, "template": {"spec": job_spec(1)}},
        {"name": "workers", "replicas": 2, "template": {"spec": job_spec(4, 8)}},
    ]
    return manifest(registry.JOBSET, spec={"replicatedJobs": jobs})


def batch_job():
    return manifest(registry.BATCH_JOB, spec=job_spec(5, 1))
