"""Tests the trees of the built-in kinds, and what Karta's own definitions make of such objects."""

import re

import pytest
import yaml

from hyperfed import registry
from hyperfed.kinds.reading import state_of
from hyperfed.trees import Node, build_tree, read_definition
from tests.sdk.manifests.builders import GPU, group, hyperjob, manifest, task, vcjob
from tests.sdk.trees.builders import (
    batch_job,
    jobset,
    leader_worker_set,
    pod,
    pytorch_job,
    ray_cluster,
    totals,
    tree_of,
)
from tests.support import REFERENCE, needs_reference


def mpi_job(version="v1"):
    roles = {"Launcher": {"template": pod()}, "Worker": {"replicas": 4, "template": pod(2)}}
    obj = manifest(registry.MPIJOB, spec={"mpiReplicaSpecs": roles})
    return obj | {"apiVersion": f"kubeflow.org/{version}"}


def ray_job():
    spec = {"entrypoint": "python train.py", "rayClusterSpec": ray_cluster()["spec"]}
    return manifest(registry.RAYJOB, spec=spec)


TOTALS = {
    "fractions of a GPU add up exactly": (pytorch_job(), (3, 3, "1250m", "1250m")),
    "limits stand in for requests, over a range": (ray_cluster(), (5, 8, "8", "32")),
    "a group's size multiplies nothing twice": (leader_worker_set(), (12, 12, "21", "21")),
    "each Job of a JobSet has its parallelism": (jobset(), (9, 9, "64", "64")),
    "a root with pods counts": (batch_job(), (5, 5, "5", "5")),
    "an MPIJob of v1": (mpi_job(), (5, 5, "8", "8")),
    "an MPIJob of v2beta1": (mpi_job("v2beta1"), (5, 5, "8", "8")),
    "a RayJob has a cluster and a submitter": (ray_job(), (6, 9, "8", "32")),
    "a VCJob": (vcjob(task("ps", 1, gpus=0), task("worker", 3, gpus=2)), (4, 4, "6", "6")),
    "a HyperJob": (hyperjob(group(task(replicas=2, gpus=8), replicas=3)), (6, 6, "48", "48")),
}


@pytest.mark.parametrize(("obj", "expected"), TOTALS.values(), ids=TOTALS)
def test_totals(obj, expected):
    tree = tree_of(obj)
    assert totals(tree) == expected
    assert Node.from_json(tree).to_json() == tree


def test_every_node_has_its_own_range():
    tree = tree_of(ray_cluster())
    head, workers = tree["children"]
    assert (tree["desired"], totals(head)) == (6, (1, 1, "0", "0"))
    assert {node["name"]: totals(node) for node in workers["children"]} == {
        "gpu": (1, 4, "8", "32"),
        "cpu": (3, 3, "0", "0"),
    }


def test_an_init_container_counts_only_where_it_is_the_larger():
    obj = batch_job()
    obj["spec"]["template"]["spec"]["initContainers"] = pod(3, "fetch")["spec"]["containers"]
    assert totals(tree_of(obj)) == (5, 5, "15", "15")


def holds(*types):
    return {"conditions": [{"type": name, "status": "True"} for name in types]}


@pytest.mark.parametrize(
    ("obj", "status", "phase", "word"),
    [
        (pytorch_job(), holds("Created"), "Pending", "Initializing"),
        (pytorch_job(), holds("Created", "Running"), "Running", "Running"),
        (pytorch_job(), holds("Running", "Succeeded"), "Completed", "Completed"),
        (batch_job(), {"active": 5}, "Pending", "Initializing"),
        (batch_job(), {"active": 5, "ready": 1}, "Running", "Running"),
        (batch_job(), {"uncountedTerminatedPods": {"succeeded": ["u"]}}, "Running", "Running"),
        (batch_job(), holds("FailureTarget", "Failed"), "Failed", "Failed"),
        (jobset(), holds("Completed"), "Completed", "Completed"),
        (ray_cluster(), {"state": "ready"}, "Running", "Running"),
        (ray_job(), {"jobDeploymentStatus": "Complete", "jobStatus": "FAILED"}, "Failed", "Failed"),
        (leader_worker_set(), holds("Available"), "Running", "Running"),
    ],
)
def test_status(obj, status, phase, word):
    obj = obj | {"status": status}
    assert (state_of(obj).phase, build_tree(obj).status) == (phase, (word,))


def test_a_malformed_status_is_undefined():
    assert build_tree(batch_job() | {"status": {"conditions": [3]}}).status == ("Undefined",)


def upstream(name):
    text = (REFERENCE / f"upstream/karta/{name}.yaml").read_text()
    # The published mpijob.yaml has lost two line breaks, and is no YAML without them.
    return yaml.safe_load(re.sub(r'"( {10}\w+:)', r'"\n\1', text))


@needs_reference
class TestKartasOwnDefinitions:
    @pytest.mark.parametrize(
        ("name", "obj"),
        [
            ("pytorch", pytorch_job()),
            ("raycluster", ray_cluster()),
            ("lws", leader_worker_set()),
            ("mpijob", mpi_job()),
        ],
    )
    def test_agree_with_ours(self, name, obj):
        theirs, ours = tree_of(obj, upstream(name)), tree_of(obj)
        assert [theirs[key] for key in ("pods", "desired", "resources")] == [
            ours[key] for key in ("pods", "desired", "resources")
        ]

    def test_jobset_counts_jobs_and_not_their_parallel_pods(self):
        assert totals(tree_of(jobset(), upstream("jobset"))) == (3, 3, "16", "16")
        assert totals(tree_of(jobset())) == (9, 9, "64", "64")

    def test_pytorch_counts_a_master_that_is_not_there(self):
        obj = pytorch_job()
        del obj["spec"]["pytorchReplicaSpecs"]["Master"]
        assert totals(tree_of(obj, upstream("pytorch"))) == (3, 3, "1", None)
        assert totals(tree_of(obj)) == (2, 2, "1", "1")

    def test_lws_does_not_know_that_a_leader_defaults_to_the_workers_template(self):
        obj = leader_worker_set()
        del obj["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
        assert totals(tree_of(obj, upstream("lws"))) == (12, 12, "18", None)
        assert totals(tree_of(obj)) == (12, 12, "24", "24")

    def test_raycluster_leaves_out_the_autoscaler_and_a_replicas_further_hosts(self):
        obj = ray_cluster()
        obj["spec"]["enableInTreeAutoscaling"] = True
        obj["spec"]["workerGroupSpecs"][1]["numOfHosts"] = 2
        assert totals(tree_of(obj, upstream("raycluster")), "cpu") == (5, 8, "0", "0")
        assert totals(tree_of(obj), "cpu") == (8, 11, "500m", "500m")

    def test_mpijob_assumes_one_worker_where_the_operator_starts_none(self):
        obj = mpi_job()
        del obj["spec"]["mpiReplicaSpecs"]["Worker"]["replicas"]
        assert totals(tree_of(obj, upstream("mpijob"))) == (2, 2, "2", "2")
        assert totals(build_tree(obj).to_json()) == (1, 1, "0", "0")

    def test_milvus_is_a_kind_of_its_own(self):
        nodes = {"queryNode": {"replicas": 2, "template": pod(1)}, "dataNode": {"replicas": 3}}
        obj = {"apiVersion": "milvus.io/v1beta1", "kind": "Milvus", "spec": {"components": nodes}}
        tree = tree_of(obj, upstream("milvus"))
        assert read_definition(upstream("milvus")).kind.key == "milvus.milvus.io"
        assert tree["resources"] == {"min": {GPU: "2"}, "max": None, "unknown": True}
        assert tree["pods"] == {"min": 5, "max": 5}
