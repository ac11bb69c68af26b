"""Builds a small valid workload of each further kind, and a kind that a user defines."""

from hyperfed import registry
from tests.sdk.manifests.builders import container, manifest


def pod(name="main", gpus=1, **spec):
    return {"spec": {"containers": [container(gpus, name=name)], **spec}}


def replicas(count, name="main", **fields):
    return {"replicas": count, "template": pod(name), **fields}


def tfjob(types=None, **spec):
    types = {"Worker": replicas(2, "tensorflow")} if types is None else types
    return manifest(registry.TFJOB, spec={"tfReplicaSpecs": types, **spec})


def pytorchjob(types=None, **spec):
    types = types or {"Master": replicas(1, "pytorch"), "Worker": replicas(2, "pytorch")}
    return manifest(registry.PYTORCHJOB, spec={"pytorchReplicaSpecs": types, **spec})


def mpijob(types=None, version="v1", **spec):
    types = types or {"Launcher": replicas(1), "Worker": replicas(2)}
    job = manifest(registry.MPIJOB, spec={"mpiReplicaSpecs": types, **spec})
    return job | {"apiVersion": f"kubeflow.org/{version}"}


def batch_job(**spec):
    return manifest(registry.BATCH_JOB, spec={"template": pod(restartPolicy="Never"), **spec})


def set_job(name="workers", **fields):
    return {"name": name, "template": {"spec": {"template": pod()}}, **fields}


def jobset(*jobs, **spec):
    return manifest(registry.JOBSET, spec={"replicatedJobs": list(jobs or [set_job()]), **spec})


def ray_cluster(**group):
    workers = {"groupName": "gpu", **replicas(2), **group}
    spec = {"headGroupSpec": {"template": pod(gpus=0)}, "workerGroupSpecs": [workers]}
    return manifest(registry.RAYCLUSTER, spec=spec)


def ray_job(**spec):
    own = {"entrypoint": "python train.py", "rayClusterSpec": ray_cluster()["spec"]}
    return manifest(registry.RAYJOB, spec=own | spec)


def leader_worker_set(**group):
    template = {"size": 4, "workerTemplate": pod(), **group}
    return manifest(registry.LEADER_WORKER_SET, spec={"leaderWorkerTemplate": template})


def clique(name="worker", **spec):
    own = {"roleName": name, "replicas": 2, "podSpec": pod()["spec"]}
    return {"name": name, "spec": own | spec}


def clique_set(*cliques, **template):
    template = {"cliques": list(cliques or [clique()]), **template}
    return manifest(registry.POD_CLIQUE_SET, spec={"template": template})


def deployment(name="demo", kind=registry.DEPLOYMENT, **spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod()["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template, **spec}
    return manifest(kind, name, spec=spec)


def stateful_set(name="demo", **spec):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claims = [{"metadata": {"name": "data"}, "spec": claim}]
    spec = {"serviceName": name, "volumeClaimTemplates": claims, **spec}
    return deployment(name, registry.STATEFUL_SET, **spec)


def one_of_each():
    kubeflow = [tfjob(), pytorchjob(), mpijob()]
    sets = [jobset(), leader_worker_set(), clique_set(), deployment(), stateful_set()]
    return [*kubeflow, batch_job(), ray_cluster(), ray_job(), *sets]


def definition(name="trainers", generation=registry.KARTA, count=".spec.workers", **kind):
    root = {
        "name": "trainer",
        "kind": {"group": "example.com", "version": "v1", "kind": "Trainer", **kind},
        "specDefinition": {"podTemplateSpecPath": ".spec.template"},
        "scaleDefinition": {"replicasPath": count},
        "statusDefinition": {
            "phaseDefinition": {"path": ".status.phase"},
            "statusMappings": {"completed": [{"byPhase": "Done"}]},
        },
    }
    return manifest(generation, name, spec={"structureDefinition": {"rootComponent": root}})


def trainer(name="demo", workers=2, **spec):
    return {
        "apiVersion": "example.com/v1",
        "kind": "Trainer",
        "metadata": {"name": name},
        "spec": {"workers": workers, "template": pod(), **spec},
    }
