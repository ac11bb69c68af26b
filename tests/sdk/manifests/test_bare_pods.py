"""Tests that a Pod in a user's file is loaded as a workload of one pod."""

from copy import deepcopy

import pytest

from hyperfed.errors import InvalidError
from hyperfed.manifests import load
from tests.sdk.manifests.kinds import pod


def bare(metadata=None, **spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata or {"name": "p"}} | pod(**spec)


@pytest.mark.parametrize(
    ("policy", "kind", "retries"),
    [
        ("Never", "Job", 0),
        ("OnFailure", "Job", 2**31 - 1),
        ("Always", "Deployment", None),
        (None, "Deployment", None),
    ],
)
def test_it_restarts_as_the_pod_would(policy, kind, retries):
    written = bare(restartPolicy=policy)
    before = deepcopy(written)
    [obj] = load([written]).objects
    assert (obj["kind"], obj["metadata"]["name"]) == (kind, "pod-p")
    assert obj["spec"].get("backoffLimit") == retries
    assert obj["spec"]["template"]["spec"]["hostname"] == "p"
    assert written == before
    assert load([obj]).objects == [obj]


def test_our_annotations_go_to_the_workload_and_others_to_the_pod():
    ours, others = {"hyperfed.io/gpu-types": "H100"}, {"example.com/note": "x"}
    [obj] = load(
        [bare({"name": "p", "labels": {"app": "a"}, "annotations": ours | others})]
    ).objects
    assert (obj["metadata"]["annotations"], obj["metadata"]["labels"]) == (ours, {"app": "a"})
    labels = {"app": "a", "hyperfed.io/pod": "p"}
    assert obj["spec"]["template"]["metadata"] == {"labels": labels, "annotations": others}


@pytest.mark.parametrize("metadata", [{"generateName": "p-"}, {"name": "a." * 40 + "a"}])
def test_a_name_that_is_no_host_name_is_taken(metadata):
    [obj] = load([bare(metadata)]).objects
    assert "hostname" not in obj["spec"]["template"]["spec"]


def test_a_fault_has_the_pods_own_path_and_line(tmp_path):
    lines = ["apiVersion: v1", "kind: Pod", "metadata: {name: p}", "spec:", "  containers:"]
    (file := tmp_path / "p.yaml").write_text("\n".join([*lines, "  - {name: A, image: i}"]))
    with pytest.raises(InvalidError) as caught:
        load([file])
    assert [(p.path, p.line) for p in caught.value.problems] == [("spec.containers[0].name", 6)]


@pytest.mark.parametrize(
    "change",
    [
        {"spec": None},
        {"spec": "x"},
        {"spec": pod(restartPolicy=["Never"])["spec"]},
        {"metadata": []},
        {"metadata": {"name": 1}},
        {"metadata": {"name": "p", "labels": {"a": 1}}},
        {"metadata": {"name": "p", "annotations": "x"}},
        {"metadata": {"name": "p", "ownerReferences": [{"kind": "Job"}]}},
        {"spce": {}},
    ],
)
def test_a_faulty_or_owned_pod_is_refused(change):
    with pytest.raises(InvalidError):
        load([bare() | change])
