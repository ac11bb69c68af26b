"""Tests scaling, editing and deleting a job that runs."""

import pytest

from hyperfed.errors import InvalidError
from tests.e2e.builders import batch_job, hyperjob, pod_template, vcjob
from tests.e2e.member import attempt
from tests.support import until


def test_pods_are_added_and_removed_in_place(fed):
    job = fed.start(hyperjob("elastic", 2))
    first = fed.pods_running()
    fed.running(fed.apply(hyperjob("elastic", 4)), pods=4)
    assert fed.pods_running() > first
    fed.running(fed.apply(hyperjob("elastic", 2)), pods=2)
    until(lambda: fed.pods_running() == first)
    assert fed.finish(job).observed_generation == 3
    assert len(fed.created()) == 1
    assert len(fed.pods_ever()) == 4


@pytest.mark.variant
def test_children_are_added_and_removed_beside_those_that_run(fed):
    job = fed.start(hyperjob("herd"))
    first = fed.pods_running()
    fed.running(fed.apply(hyperjob("herd", children=3)), pods=3)
    fed.running(fed.apply(hyperjob("herd")), pods=1)
    until(lambda: fed.pods_running() == first)
    assert fed.finish(job).split_count == 1
    assert len(fed.created()) == 3


@pytest.mark.variant
def test_a_template_edit_is_refused_unless_it_may_restart(fed):
    job = fed.start(hyperjob("edited", on="north"))
    pods, edited = fed.pods_running(), hyperjob("edited", on="north", image="train:2")
    refusal = fed.cli("apply", given=[edited], status=1).stderr
    assert "containers[0].image" in refusal
    assert "--restart" in refusal
    assert fed.hub.get(job).spec == job.spec
    assert fed.pods_running() == pods

    fed.cli("apply", "--restart", given=[edited])
    until(lambda: fed.status(job).children[0].attempt == 2)
    fed.running(job)
    [pod] = fed["north"].pods("edited-g-0")
    assert pod["spec"]["containers"][0]["image"] == "train:2"
    assert [attempt(copy) for _, copy in fed.jobs_ever()] == [1, 2]


def test_a_finished_job_cannot_be_edited(fed):
    fed.reaches(fed.apply(hyperjob("done", seconds=0)), "Completed")
    with pytest.raises(InvalidError, match="has ended"):
        fed.apply(hyperjob("done", 2, seconds=0))


def test_deleting_removes_children_and_pods_from_every_cluster(fed):
    fed.start(hyperjob("wide", 9, children=2))
    assert fed.cli("delete", "hj", "wide").stdout == "hyperjob/wide deleted\n"
    for member in fed.members.values():
        until(lambda m=member: m.list("Job") == m.list("Pod") == [])
    until(lambda: [fed.free(name) for name in fed.members] == [128, 96, 64])
    assert "there is no hyperjob wide" in fed.cli("get", "hj", "wide", status=1).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "manifest"),
    [
        ("Job", vcjob("tagged")),
        ("BatchJob", batch_job("tagged", pod_template(restartPolicy="Never"))),
    ],
)
def test_a_removed_label_or_annotation_leaves_the_member_without_a_restart(fed, kind, manifest):
    def tagged(*keys):
        entries = dict.fromkeys(keys, "x")
        notes = entries | {"hyperfed.io/cluster-names": "west"}
        return manifest | {"metadata": {"name": "tagged", "labels": entries, "annotations": notes}}

    def keys():
        metadata = fed["west"].get(kind, "tagged")["metadata"]
        return [{"stage", "a.io/team"} & {*metadata[field]} for field in ("labels", "annotations")]

    fed.start(tagged("stage", "a.io/team"))
    pods = fed.pods_running()
    fed.apply(tagged("stage"))
    until(lambda: keys() == [{"stage"}] * 2)
    fed.apply(tagged())
    until(lambda: keys() == [set()] * 2)
    assert fed.pods_running() == pods
