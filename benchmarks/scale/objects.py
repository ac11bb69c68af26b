"""Builds the nodes and jobs of the scale benchmark.

Four fifths of each cluster form a pool that the running jobs fill and the waiting ones ask for. The
rest is spare, for the jobs whose cost is measured.
"""

from benchmarks.members import POOL
from hyperfed.jsontypes import Json

GPU = "nvidia.com/gpu"
RACK = "example.com/rack"
BUSY, SPARE = "busy", "spare"
NODES, BUSY_NODES, PODS = 500, 400, 8
JOBS = BUSY_NODES // PODS
"""So many run in each cluster, and as many wait for each."""
TEAMS = tuple(f"team-{n}" for n in range(10))
PROBES = "probes"
NAMESPACES = (*TEAMS, PROBES)
_SHAPES = 23


def node(name: str, index: int) -> Json:
    labels = {
        "kubernetes.io/hostname": name,
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": "gpu-8x",
        "topology.kubernetes.io/zone": f"zone-{index % 3}",
        RACK: f"rack-{index // 16}",
        POOL: BUSY if index < BUSY_NODES else SPARE,
    }
    room = {"cpu": "96", "memory": "1Ti", "ephemeral-storage": "4Ti", "pods": "110", GPU: "8"}
    status = {"allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def pod_spec(pool: str, cpus: int = 8, gpus: int = 8) -> Json:
    container = {
        "name": "trainer",
        "image": "example.com/trainer:1",
        "command": ["python", "train.py"],
        "resources": {"limits": {"cpu": str(cpus), "memory": "64Gi", GPU: str(gpus)}},
    }
    return {"restartPolicy": "Never", "nodeSelector": {POOL: pool}, "containers": [container]}


def _hyperjob(namespace: str, name: str, pods: int, spec: Json, **group: object) -> Json:
    task = {"name": "worker", "replicas": pods, "template": {"spec": spec}}
    replicated = {"name": "train", "replicas": 1, "templateSpec": {"tasks": [task]}, **group}
    return {
        "apiVersion": "training.volcano.sh/v1alpha1",
        "kind": "HyperJob",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"replicatedJobs": [replicated]},
    }


def team_job(number: int) -> Json:
    """No two have the same template, and they ask for a few dozen different amounts."""
    spec = pod_spec(BUSY, cpus=8 + number % _SHAPES)
    spec["containers"][0]["args"] = [f"--seed={number}"]
    return _hyperjob(TEAMS[number % len(TEAMS)], f"job-{number}", PODS, spec)


def probe_job(name: str, pool: str = SPARE) -> Json:
    return _hyperjob(PROBES, name, PODS, pod_spec(pool))


def split_job(gpus: int) -> Json:
    policy = {"mode": "auto", "accelerators": gpus, "acceleratorType": GPU}
    return _hyperjob(PROBES, "split", gpus // 8, pod_spec(SPARE), splitPolicy=policy)
