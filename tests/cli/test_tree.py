"""Tests `tree -f`."""

import json

import pytest

from tests.sdk.trees.builders import (
    component,
    jobset,
    karta,
    pod,
    pytorch_job,
    ray_cluster,
    totals,
    trainer,
)
from tests.services.objects import config_map
from tests.support import REFERENCE, needs_reference, reference_files

PODS_AND_CPU = {
    "kueue--sample-tfjob": (3, 3, "3", "3"),
    "mpi-operator--tensorflow-benchmarks-tensorflow-benchmarks": (3, 3, "0", "0"),
    "trainer--dist-mnist-tf_job_mnist": (4, 4, "0", "0"),
    "trainer--imagenet-imagenet": (1, 3, "4", "12"),
    "trainer--mpi-tensorflow-mnist-elastic": (3, 3, "5", "5"),
    "trainer--pytorch-simple": (2, 2, "0", "0"),
    "trainer--v1-pytorch_job_mnist_nccl": (2, 2, "0", "0"),
    "jobset--depends-on-depends-on": (6, 6, "0", "0"),
    "jobset--resnet-cifar10-resnet": (4, 4, "0", "0"),
    "jobset--simple-success-policy": (3, 3, "0", "0"),
    "kueue--dra-sample-dra-rct-job": (1, 1, "1", "1"),
    "kueue--sample-job-partial-admission": (20, 20, "20", "20"),
    "kueue--sample-job": (3, 3, "3", "3"),
    "kueue--tas-sample-job-required": (10, 10, "10", "10"),
    "kuberay--ray-cluster.autoscaler": (1, 11, "1500m", "11500m"),
    "kueue--ray-cluster-sample": (2, 11, "2", "11"),
    "lws--gang-scheduling-lws-sample-volcano": (8, 8, "400m", "400m"),
    "lws--sample-lws": (12, 12, "600m", "600m"),
    "grove--01_core-concepts-multi-node-disaggregated": (13, 13, "130m", "130m"),
    "grove--simple-simple1": (9, 31, "90m", "310m"),
    "grove--simple-simple2-explicit-startup-order": (9, 11, "90m", "110m"),
}
FOLDERS = ("kubeflow", "jobset", "batchjob", "raycluster", "leaderworkerset", "podcliqueset")


def trees(result):
    return json.loads(result.out)["workloads"]


@pytest.mark.parametrize("path", [p for f in FOLDERS for p in reference_files(f"manifests/{f}/*")])
def test_reference_manifests(offline, path):
    [tree] = trees(offline("tree -o json -f", path))
    assert totals(tree, "cpu") == PODS_AND_CPU[path.stem]


def test_the_terminal_tree(offline, write):
    assert offline("tree -f", write("a.yaml", config_map(), ray_cluster(), jobset())).out == (
        "NAME        KIND         PODS       NVIDIA.COM/GPU\n"
        "demo        RayCluster   5..8 (6)   8..32\n"
        "├─ head     Pod          1          -\n"
        "└─ worker                4..7 (5)   8..32\n"
        "   ├─ gpu   Pod          1..4 (2)   8..32\n"
        "   └─ cpu   Pod          3          -\n"
        "\n"
        "NAME            KIND     PODS   NVIDIA.COM/GPU\n"
        "demo            JobSet   9      64\n"
        "├─ driver       Job      1      -\n"
        "└─ workers x2   Job      8      64\n"
    )


def test_fractions_of_a_gpu_are_counted_though_they_cannot_be_applied(offline, write):
    path = write("a.yaml", pytorch_job())
    result = offline("tree -f", path)
    assert result.rows[1] == ["demo", "PyTorchJob", "3", "1.25"]
    assert "must be a whole number, not 0.25 (`apply` refuses this" in result.err
    assert "must be a whole number" in offline("validate -f", path, status=1).err


def test_a_defined_kind_with_its_status_an_open_range_and_unknown_resources(offline, write):
    obj = trainer(worker={"minReplicas": 3, "template": pod("0.25")}) | {"status": {"phase": "Up"}}
    definition = write("karta.yaml", karta(component("worker"), component("cache")))
    assert offline("tree -f", write("a.yaml", obj), "-f", definition).rows[1:] == [
        ["demo", "Trainer", "4+", "(4)", "0.75+?", "Running"],
        ["├─", "worker", "3+", "(3)", "0.75+"],
        ["└─", "cache", "1", "?"],
    ]


@needs_reference
def test_a_definition_without_a_name_reads_a_built_in_kind(offline, write):
    definition = REFERENCE / "upstream/karta/jobset.yaml"
    [tree] = trees(offline("tree -o json -f", write("a.yaml", jobset()), "-f", definition))
    assert totals(tree) == (3, 3, "16", "16")


def test_a_kind_that_is_not_held_is_named(offline, write):
    result = offline("tree -o json -f", write("a.yaml", trainer(), jobset()))
    assert "warning: " in result.err
    assert "'Trainer' of 'example.com/v1'" in result.err
    assert [tree["kind"] for tree in trees(result)] == ["JobSet"]


def test_a_cycle_is_refused_with_its_line(offline, write):
    path = write("a.yaml", trainer(), karta(component("a"), ownerRef="a"))
    result = offline("tree -f", path, status=1)
    assert len(result.err.splitlines()) == 1
    assert "a.yaml:" in result.err
    assert "cycle: 'trainer' -> 'a' -> 'trainer'" in result.err


def test_files_without_a_workload_and_wrong_usage(offline, write):
    path = write("a.yaml", config_map())
    assert offline("tree -f", path).err == "There is no job among these objects.\n"
    assert trees(offline("tree -o json -f", path)) == []
    assert "a file has no pods" in offline("tree --pods -f", path, status=2).err
    assert "give a kind" in offline("tree", status=2).err
