"""Tests a HyperJob's own rules, its annotations and its splitting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperfed.errors import InvalidError
from hyperfed.kinds.hyperjob.splitting import Split, split_of, static_shares
from hyperfed.manifests.validation.annotations import Options, parse_duration, read_options
from tests.sdk.manifests.builders import (
    GPU,
    container,
    fault,
    group,
    hyperjob,
    task,
    warnings,
    with_metadata,
)


def split(*tasks, mode="static", total=None, kind=None, replicas=None, **fields):
    policy = {"mode": mode, "accelerators": total, "acceleratorType": kind}
    policy = {key: value for key, value in policy.items() if value is not None}
    replicas = replicas or (1 if mode == "auto" else 2)
    return group(*tasks, splitPolicy=policy, replicas=replicas, **fields)


def annotated(job, name, value):
    return with_metadata(job, annotations={f"hyperfed.io/{name}": value})


MASTER = task("master", 1)
EIGHTS = task(replicas=4, gpus=8)
AMD = task("amd", pod={"containers": [container(resources={"limits": {"amd.com/gpu": 1}})]})
PARTITIONED = task(partitionPolicy={"totalPartitions": 1, "partitionSize": 2})
REFUSED = [
    (hyperjob(replicatedJobs=[]), "replicatedJobs: must not be empty"),
    (hyperjob(group(), group()), "replicatedJobs[1].name: 'trainer' is used twice"),
    (hyperjob(group(task("0-w"), name="a"), group(task("w"), name="a-0")), "names of those of 'a'"),
    (hyperjob(group(replicas=2), minAvailable=3), "3 is more than the 2 children"),
    (hyperjob(maxDomains=0), "must be at least 1"),
    (hyperjob(plugins={"svc": []}), "is not a HyperJob plugin"),
    (hyperjob(group(spec={"minAvailable": 3})), "templateSpec.minAvailable: 3 is more"),
    (hyperjob(group(task(replicas=128)), name="a" * 55), "55 characters, and at most 42 are"),
    (hyperjob(group(replicas=11), name="a" * 44), "at most 43 are"),
    (hyperjob(split(total=202), name="a" * 43), "at most 42 are"),
    (hyperjob(split(mode="auto", total=11), name="a" * 43), "at most 42 are"),
    (hyperjob(split(mode=None)), "splitPolicy.mode: is required"),
    (hyperjob(split(mode="auto", replicas=2)), "must be 1 when splitPolicy.mode is auto"),
    (hyperjob(split(kind="nvidia.com/gpus")), f"did you mean {GPU}?"),
    (hyperjob(split(task(), AMD)), f"the tasks ask for amd.com/gpu, {GPU}"),
    (hyperjob(split(task(gpus=0))), "the tasks ask for no accelerator"),
    (hyperjob(split(EIGHTS, total=100)), "the nearest totals are 96 and 104"),
    (hyperjob(split(MASTER, EIGHTS, total=32)), "the nearest totals are 25 and 33"),
    (hyperjob(split(EIGHTS, total=16, replicas=3)), "the least total is 24"),
    (hyperjob(split(MASTER, EIGHTS, mode="auto", total=1)), "the least total is 9"),
    (hyperjob(split(PARTITIONED, total=7)), "can't be reached with whole partitions of 2"),
    (hyperjob(split(spec={"minSuccess": 1})), "minSuccess: can't be honoured"),
    (hyperjob(split(MASTER, task(), spec={"plugins": {"mpi": []}})), "its own master"),
    (annotated(hyperjob(), "min-success", "2"), "2 is more than the 1 children"),
    (annotated(hyperjob(), "group-min-available", "train=1"), "did you mean trainer?"),
    (annotated(hyperjob(), "elastic", True), "put it in quotes"),
    (annotated(hyperjob(group(replicas=3), maxDomains=2), "spread", "Distinct"), "too few for 3"),
]


@pytest.mark.parametrize(("job", "expected"), REFUSED, ids=[text for _, text in REFUSED])
def test_refused(job, expected):
    assert expected in fault(job)


@pytest.mark.parametrize(
    "job",
    [
        hyperjob(group(task(replicas=128)), name="a" * 42),
        hyperjob(split(total=200), name="a" * 43),
        hyperjob(split(mode="auto", total=11), name="a" * 43, maxDomains=10),
        hyperjob(split(mode="auto", total=4), minAvailable=2),
        hyperjob(group(replicas=0)),
        hyperjob(split(total=100_000, replicas=1000)),
        annotated(hyperjob(), "suspend", "true"),
    ],
)
def test_accepted_without_a_word(job):
    assert warnings(job) == []


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (hyperjob(group(spec={"minAvailable": 1})), "the gang is 1 of 2 pods"),
        (hyperjob(split(spec={"minAvailable": 1})), "a split child needs all its pods"),
        (hyperjob(split(MASTER | {"dependsOn": {"name": ["worker"]}}, task())), "of child 0"),
        (hyperjob(split(MASTER, task(dependsOn={"name": ["master"]}))), "holds back only"),
    ],
)
def test_warned(job, expected):
    [warning] = warnings(job)
    assert expected in warning


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (group(), None),
        (split(EIGHTS), Split("static", GPU, 0, 4)),
        (split(MASTER, EIGHTS, mode="auto", total=201), Split("auto", GPU, 1, 25)),
        (split(task("ps", 9, gpus=0), EIGHTS, total=64), Split("static", GPU, 1, 8)),
        (split(task("a"), task("b"), total=6), Split("static", GPU, 0, 4)),
        (split(EIGHTS, AMD, kind="amd.com/gpu"), Split("static", "amd.com/gpu", 1, 2)),
    ],
)
def test_split_of(item, expected):
    assert split_of(item) == expected


@given(st.integers(1, 1000), st.integers(0, 100_000))
def test_static_shares_are_even_and_larger_first(replicas, extra):
    shares = static_shares(Split("static", GPU, 0, replicas + extra), replicas)
    assert (len(shares), sum(shares)) == (replicas, replicas + extra)
    assert shares == sorted(shares, reverse=True)
    assert shares[0] - shares[-1] <= 1


def test_options():
    assert read_options(None) == read_options({"other": "x"}) == Options()
    written = {
        "spread": "Distinct",
        "elastic": "true",
        "suspend": "True",
        "restart-on-edit": "true",
        "group-min-available": "a=1, b=0",
        "min-success": "2",
        "max-restarts": "0",
        "termination-delay": "0",
        "start-timeout": "1h",
        "cluster-loss-timeout": "1.5m",
        "on-cluster-loss": "Fence",
    }
    options = read_options({f"hyperfed.io/{name}": text for name, text in written.items()})
    assert options == Options(
        spread_distinct=True,
        elastic=True,
        suspend=True,
        restart_on_edit=True,
        group_min_available={"a": 1, "b": 0},
        min_success=2,
        termination_delay=0,
        start_timeout=3600,
        max_restarts=0,
        on_cluster_loss="Fence",
        cluster_loss_timeout=90,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("spread", "yes"), ("elastic", "1"), ("min-success", "0"), ("max-restarts", "-1")],
        *[("start-timeout", "0s"), ("termination-delay", "-1s"), ("on-cluster-loss", "Retry")],
        *[("group-min-available", "a"), ("group-min-available", "a=1,a=2"), ("unheard-of", "1")],
    ],
)
def test_bad_options(name, text):
    with pytest.raises(InvalidError, match=name):
        read_options({f"hyperfed.io/{name}": text})


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("1h30m", 5400), ("250ms", 0.25), (".5s", 0.5), ("-2m", -120)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "1d", "m", "1h 30m", "1e3s", "9" * 400 + "h"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match=r"duration|292 years"):
        parse_duration(text)


@pytest.mark.parametrize("plugin", ["pytorch", "tensorflow", "ray", "hcclrank"])
def test_a_plugin_that_would_cut_a_split_job_into_several_is_refused(plugin):
    part = split(spec={"plugins": {plugin: []}})
    assert "would connect only the pods of one child" in fault(hyperjob(part))
