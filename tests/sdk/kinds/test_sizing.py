"""The annotation `gpus` takes what people type, and refuses what it can't honour."""

import pytest

from hyperfed.kinds.gpu_size import Size, pod_sizes, read_size
from hyperfed.manifests import check
from hyperfed.manifests.validation.annotations import parse_gpus
from hyperfed.trees import build_tree
from tests.hub import builders as b
from tests.sdk.manifests.builders import container, fault, job_template, warnings

TORCH = {"pytorch": []}


def sized(gpus="16", task=None, plugins=TORCH, options=None, **group):
    own = b.group(task or b.task(replicas=1, gpus=0), **group)
    return b.annotated(b.hyperjob(own, plugins=plugins), gpus=gpus, **options or {})


def with_container(**fields):
    return b.task(replicas=1, pod={"containers": [container(0, **fields)]})


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("16", "16"),
        ("h100:8", "H100:8"),
        (" H100 : 16 , a100 80gb:32 ", "H100:16,A100-80GB:32"),
        ("H100", "H100:1"),
        ("0", "0"),
        ("H100:0", "0"),
        ("any:4,4", "4"),
    ],
)
def test_what_people_type_is_understood(text, normal):
    assert ",".join(map(str, parse_gpus(text))) == normal


@pytest.mark.parametrize("text", ["", "H100:", ":8", "8:H100", "8xH100", "0.5", "-1", "8,", "²"])
def test_other_text_is_refused_with_an_example(text):
    assert "such as 8 or H100:16" in fault(sized(text))


@pytest.mark.parametrize(
    ("obj", "words"),
    [
        (sized("100001"), "over the limit"),
        (sized(",".join("123456789")), "at most 8 alternatives"),
        (sized(options={"gpu_types": "H100"}), "gpu-types]: can't be used with hyperfed.io/gpus"),
        (sized(plugins={}, options={"elastic": "true"}), "exactly one of those totals"),
        (sized(task=b.task(replicas=1)), "resources[nvidia.com/gpu]: can't be set"),
        (sized(task=with_container(resources={"limits": {"amd.com/gpu": 1}})), "can't be set"),
        (sized(task=b.task(replicas=2, gpus=0)), "tasks[0].replicas: must be 1"),
        (sized(replicas=2), "replicatedJobs[0].replicas: must be 1"),
        (sized(spec={"minSuccess": 1}), "minSuccess: can't be used"),
        (b.annotated(b.hyperjob(b.group(b.task("a"), b.task("b"))), gpus="8"), "has 2 tasks"),
        (b.annotated(b.job(gpus=0), gpus="8"), "only for a HyperJob, not for a Job"),
        (b.annotated(job_template(), gpus="8"), "only for a HyperJob, not for a JobTemplate"),
        (b.annotated(b.gang(), cpus_per_gpu="4"), "needs hyperfed.io/gpus"),
        (sized(options={"memory_per_gpu": "0"}), "more than zero"),
        (
            sized("8", with_container(resources={"limits": {"cpu": 1}}), {}, {"cpus_per_gpu": "2"}),
            "can't be set with hyperfed.io/cpus-per-gpu",
        ),
    ],
)
def test_what_cannot_be_honoured_is_an_error(obj, words):
    assert words in fault(obj)


def test_names_must_be_short_enough_for_the_most_pods():
    name = "n" * 44
    assert not warnings(b.with_metadata(sized("1"), name=name))
    assert "characters" in fault(b.with_metadata(sized("1024"), name=name))


def test_likely_slips_are_warned_of():
    assert not warnings(sized(task=with_container(resources={"limits": {"example.com/fuse": 1}})))
    assert "13 GPUs divide only into pods of 1" in warnings(sized("13"))[0]
    fixed = with_container(command=["torchrun", "--nproc_per_node", "8", "train.py"])
    assert "fixes --nproc-per-node" in warnings(sized(task=fixed))[0]


@pytest.mark.parametrize(
    ("gpus", "node", "sizes"),
    [
        (16, 8, (8, 4)),
        (16, 4, (4, 2)),
        (12, 8, (6, 4, 3)),
        (7, 8, (7,)),
        (13, 8, (1,)),
        (4, 2, (2,)),
    ],
)
def test_pods_go_down_to_half_of_the_largest(gpus, node, sizes):
    assert pod_sizes(gpus, node) == sizes


def test_only_a_whole_size_is_read_from_a_mark():
    size = Size("A100-80GB", 16, 8, b.GPU)
    assert read_size(size.mark) == size
    faulty = ("", "H100:16:5:a/b", "H100:16:0:a/b", "H100:0:8:", "H100:999999:1:a/b", ":8:8:")
    assert not any(map(read_size, faulty))


def test_a_tree_shows_the_first_alternative():
    tree = build_tree(check(sized("MI300X:16,32", options={"cpus_per_gpu": "2"}))[0])
    assert (tree.totals.pods.now, tree.totals.min) == (2, {"amd.com/gpu": 16_000, "cpu": 32_000})
    assert tree.note == "the hub picks its pods, for MI300X:16 or 32 GPUs"
