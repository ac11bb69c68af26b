"""Tests `plan` for kinds other than Volcano's."""

import json

import pytest

from hyperfed.kinds import podgroups
from tests.hub.kinds import ray_cluster, tfjob
from tests.sdk.manifests import kinds
from tests.support import reference_files

PLAN = "plan --fleet fleet.yaml -o json -f"
PODS = {
    "kueue--sample-tfjob": 3,
    "mpi-operator--tensorflow-benchmarks-tensorflow-benchmarks": 3,
    "trainer--dist-mnist-tf_job_mnist": 4,
    "trainer--imagenet-imagenet": 2,
    "trainer--mpi-tensorflow-mnist-elastic": 3,
    "trainer--pytorch-simple": 2,
    "trainer--v1-pytorch_job_mnist_nccl": 2,
    "jobset--depends-on-depends-on": 6,
    "jobset--resnet-cifar10-resnet": 4,
    "jobset--simple-success-policy": 3,
    "kueue--dra-sample-dra-rct-job": 1,
    "kueue--sample-job-partial-admission": 20,
    "kueue--sample-job": 3,
    "kueue--tas-sample-job-required": 10,
    "kuberay--ray-cluster.autoscaler": 1,
    "kueue--ray-cluster-sample": 2,
    "lws--gang-scheduling-lws-sample-volcano": 8,
    "lws--sample-lws": 12,
    "grove--01_core-concepts-multi-node-disaggregated": 13,
    "grove--simple-simple1": 9,
    "grove--simple-simple2-explicit-startup-order": 9,
}
RACK = "cloud.provider.com/topology-rack"
HARDWARE = {
    "kueue--tas-sample-job-required": ({"labels": {RACK: "r1"}}, f"no node with the label {RACK}"),
    "kueue--dra-sample-dra-rct-job": (
        {"devices": [{"class": "gpu.example.com"}]},
        "no DRA devices",
    ),
}
"""What a node needs for the job, as it would under Kueue, and the reason given without it."""
FOLDERS = ("kubeflow", "jobset", "batchjob", "raycluster", "leaderworkerset", "podcliqueset")


@pytest.mark.parametrize(
    "path", [p for name in FOLDERS for p in reference_files(f"manifests/{name}/*")]
)
def test_reference_manifests_go_whole_to_one_cluster(offline, write, path):
    if path.stem in HARDWARE:
        node, lack = HARDWARE[path.stem]
        [workload] = json.loads(offline(PLAN, path).out)["workloads"]
        assert not workload["placed"]
        assert lack in str(workload["reasons"])
        nodes = [{"resources": {"cpu": 16, "memory": "64Gi"}} | node]
        write("fleet.yaml", {"clusters": [{"name": "west", "nodes": nodes}]})
    [workload] = json.loads(offline(PLAN, path).out)["workloads"]
    [child] = workload["children"]
    assert (workload["placed"], child["pods"]) == (True, PODS[path.stem])
    gangs = [group["metadata"]["name"] for group in child["companions"]]
    assert gangs == ([child["name"]] if path.parent.name == "kubeflow" else [])


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("volcano", [podgroups.VOLCANO]),
        ("scheduler-plugins", [podgroups.PLUGINS]),
        ("scheduler-plugins-legacy", [podgroups.LEGACY_PLUGINS]),
        ("none", []),
    ],
)
def test_the_fleet_file_names_the_gang_scheduler(offline, write, name, versions):
    nodes = [{"resources": {"cpu": 8, "nvidia.com/gpu": 8}}]
    write("fleet.yaml", {"clusters": [{"name": "west", "gangScheduler": name, "nodes": nodes}]})
    [workload] = json.loads(offline(PLAN, write("a.yaml", tfjob())).out)["workloads"]
    assert [g["apiVersion"] for c in workload["children"] for g in c["companions"]] == versions
    assert ("has no gang scheduler" in str(workload["reasons"])) == (name == "none")


@pytest.mark.parametrize("build", [kinds.tfjob, kinds.pytorchjob, kinds.mpijob])
def test_the_way_out_that_a_cluster_without_gang_scheduler_names_works(offline, write, build):
    nodes = [{"resources": {"cpu": 64, "memory": "1Ti", "nvidia.com/gpu": 16}}]
    write("fleet.yaml", {"clusters": [{"name": "west", "gangScheduler": "none", "nodes": nodes}]})
    job = build()
    text = offline("plan --fleet fleet.yaml -f", write("a.yaml", job)).out
    assert "setting runPolicy.schedulingPolicy.minAvailable to 1" in " ".join(text.split())
    job["spec"]["runPolicy"] = {"schedulingPolicy": {"minAvailable": 1}}
    [workload] = json.loads(offline(PLAN, write("a.yaml", job)).out)["workloads"]
    assert workload["placed"]


def test_the_fleet_file_grants_privileges(offline, write):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    write("a.yaml", claim | {"spec": spec | {"volumeName": "nfs"}}, tfjob(pod={"volumes": volumes}))

    def plan(*privileges, status=0):
        nodes = [{"resources": {"cpu": 64, "nvidia.com/gpu": 8}}]
        cluster = {"name": "west", "privileges": list(privileges), "nodes": nodes}
        write("fleet.yaml", {"clusters": [cluster]})
        return offline("plan --fleet fleet.yaml -f a.yaml", status=status)

    assert "needs the privilege named-volumes" in plan("node-ports").out
    assert "would start" in plan("named-volumes").out
    assert "named-volumes" in plan("named-volume", status=1).err


def test_the_text_says_what_is_added_overruled_and_left_open(offline, write):
    write("a.yaml", tfjob(pod={"schedulerName": "other"}), ray_cluster(maxReplicas=9))
    text = offline("plan --fleet fleet.yaml -f a.yaml").out
    assert f"With a PodGroup of {podgroups.VOLCANO} in east: minMember 4" in text
    assert "schedulerName other gives way to the gang scheduler volcano" in text
    assert "scaling gpu beyond 2" in text
