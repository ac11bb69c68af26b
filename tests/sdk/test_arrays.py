"""Tests the annotation `array`: its notation, and the jobs that may have it."""

import random

import pytest

from hyperfed import marks, registry
from hyperfed.arrays.indexes import IndexSet, parse_array
from hyperfed.arrays.tasks import render_task, task_of
from hyperfed.errors import InvalidError
from hyperfed.manifests import check
from tests.sdk.manifests.builders import (
    container,
    fault,
    hyperjob,
    job_template,
    jobflow,
    manifest,
    task,
    vcjob,
    with_metadata,
)


def array(obj, text="0-99"):
    return with_metadata(obj, annotations={"hyperfed.io/array": text})


@pytest.mark.parametrize(
    ("text", "indexes", "limit"),
    [
        ("7", [7], None),
        ("0-3", [0, 1, 2, 3], None),
        ("1,3,5-7%2", [1, 3, 5, 6, 7], 2),
        ("0-16:5", [0, 5, 10, 15], None),
        ("4, 2-4 %10", [2, 3, 4], 10),
        ("999999", [999999], None),
    ],
)
def test_slurms_notation_is_read(text, indexes, limit):
    found = parse_array(text)
    assert (list(found.indexes), found.limit) == (indexes, limit)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is not an index or a range"),
        ("%10", "is not an index or a range"),
        ("1,,2", "is not an index or a range"),
        ("-1", "is not an index or a range"),
        ("3:2", "is not an index or a range"),
        ("9-1", "ends before it begins"),
        ("0-9:0", "must be at least 1"),
        ("0-9%0", "leave it out for no limit"),
        ("0-9%2%3", "how many tasks may run at a time"),
        ("0-100000", "100,001 tasks are over the limit of 100,000"),
        ("1000000", "over the highest index"),
        pytest.param("1," * 40_000 + "1", "is longer than", id="long"),
    ],
)
def test_a_faulty_value_is_refused_with_its_cause(text, words):
    assert words in fault(array(vcjob(), text))


def test_any_set_reads_back_from_its_text():
    chance = random.Random(0)
    for _ in range(300):
        members = {n for n in range(60) if chance.random() < chance.choice((0.1, 0.9))} | {61}
        indexes = IndexSet.of(members)
        assert set(parse_array(indexes.text(1000)).indexes) == members


def test_the_text_of_a_large_set_is_short():
    assert IndexSet.of(range(1, 100_000, 2)).text(50) == "1-99999:2"
    assert IndexSet.of(n * n for n in range(300)).text(12) == "0-1,4,9,16,..."
    assert IndexSet().text(10) == ""


def test_only_a_job_that_runs_to_completion_can_be_an_array():
    labels = {"app": "a"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container()]}}
    service = manifest(
        registry.find_kind("deployment"),
        spec={"selector": {"matchLabels": labels}, "template": pod},
    )
    assert "this Deployment never does" in fault(array(service))
    for obj in (jobflow(), job_template()):
        assert "a flow's step can't be an array" in fault(array(obj))


@pytest.mark.parametrize("build", [vcjob, hyperjob])
def test_every_name_that_an_array_may_have_gives_valid_tasks(build):
    longest = max(n for n in range(1, 64) if not _is_refused(array(build(name="a" * n), "99999")))
    assert "is too long for an array" in fault(array(build(name="a" * (longest + 1)), "99999"))
    obj, _ = check(array(build(name="a" * longest), "99999"))
    job = render_task(obj, task_of(obj, 30, 99999))
    assert not _is_refused(job)
    assert _is_refused(with_metadata(job, name="a" + job["metadata"]["name"]))


def _is_refused(obj):
    try:
        check(obj)
    except InvalidError:
        return True
    return False


def test_a_job_without_pods_of_its_own_is_no_array():
    spec = {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "shared"}}
    obj = manifest(registry.find_kind("rayjob"), spec=spec)
    assert "no pod template that could get HYPERFED_ARRAY_INDEX" in fault(array(obj))


def test_a_large_job_is_no_array():
    large = task(pod={"containers": [container(args=["x" * 300_000])]})
    assert "at most 256 KiB" in fault(array(vcjob(large)))


def test_nobody_can_pass_a_job_off_as_a_task():
    forged = {"labels": {marks.ARRAY_NAME: "a"}, "annotations": {marks.ARRAY_TASK: "a/b/1/1"}}
    assert check(with_metadata(vcjob(), **forged))[0] == check(vcjob())[0]
