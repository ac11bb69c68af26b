"""Tests where a job with a workdir goes, and what follows if its pods can't get it."""

from dataclasses import replace

import pytest

from hyperfed import features, registry
from hyperfed.bundles import delivery
from hyperfed.bundles.validation import check_workdir
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests.validation.report import Report
from hyperfed_hub.model.reports import TaskReport
from tests.hub import builders as b
from tests.hub.test_defined_kinds import MARKED, UNMARKED, TrainerWorld, trainer
from tests.hub.world import World

DIGEST = "sha256:" + "a" * 64


def world_with(job, has=features.ALL, **clusters):
    world = World(**clusters)
    for member in world.members.values():
        member.info, member.sent = replace(member.info, features=has), None
    world.apply(b.annotated(job, workdir=DIGEST))
    return world


def report(world, cluster, reason, **counts):
    """The cluster's agent says so of the attempts that it has now."""
    member = world.members[cluster]
    plain, known = member._report_on, set(member.jobs)

    def report_on(id_, job):
        usual = plain(id_, job)
        tasks = tuple(TaskReport(task.name, bound=task.bound, **counts) for task in usual.tasks)
        return replace(usual, reason=reason, message="why", tasks=tasks) if id_ in known else usual

    member._report_on = report_on
    world.settle()


def clusters(world):
    return sorted(world.running())


@pytest.mark.parametrize(
    ("lacking", "words"), [(features.WORKDIR, "too old"), (features.POD_EXEC, "workdirAccess")]
)
def test_only_an_agent_with_the_feature_and_the_right_gets_it(lacking, words):
    world = world_with(b.job(), features.ALL - {lacking}, a=1)
    assert not clusters(world)
    assert words in str(world.why())
    member = world.members["a"]
    member.info, member.sent = replace(member.info, features=features.ALL), None
    world.settle()
    [task] = world.manifests()["a"]["spec"]["tasks"]
    [init] = task["template"]["spec"]["initContainers"]
    assert {"name": delivery.DIGEST_VARIABLE, "value": DIGEST} in init["env"]


def test_a_slow_delivery_is_no_broken_gang():
    world = world_with(b.gang(), a=1, b=1)
    before = world.attempts()
    report(world, "a", delivery.PENDING, pending=1)
    world.wait(3600)
    assert world.attempts() == before


def test_a_job_that_can_not_get_its_files_moves_at_once_and_at_no_restart():
    world = world_with(b.job(), a=1, b=2)
    assert clusters(world) == ["a"]
    report(world, "a", delivery.UNDELIVERED, pending=1, faulty=1)
    assert clusters(world) == ["b"]
    assert world.status()["gang"]["restarts"] == 0
    assert any("withdrawn from a, since why" in event for event in world.events())


def test_an_unsuited_image_fails_the_whole_job_at_once():
    world = world_with(b.gang(), a=1, b=1)
    report(world, "a", delivery.UNSUITED_IMAGE, pending=1, faulty=1)
    assert (world.status()["phase"], clusters(world)) == ("Failed", [])
    assert world.status()["children"][0]["message"] == "stopped, since why"


def test_a_job_that_can_do_without_that_pod_runs_on():
    world = world_with(b.job(pods=2, minAvailable=1), a=2)
    before = world.attempts()
    report(world, "a", delivery.UNDELIVERED, running=1, pending=1, faulty=1)
    assert world.attempts() == before


@pytest.mark.parametrize(("where", "suits"), [(MARKED, True), (UNMARKED, False)])
def test_a_defined_kind_needs_a_whole_pod_template(where, suits):
    obj = TrainerWorld(where).checked(b.annotated(trainer(), workdir=DIGEST))
    check_workdir(obj, registry.kind_of(obj), found := Report())
    assert (not found.errors) == suits
    [group] = read_workload(obj).groups.values()
    [init] = group.template.receiving_workdir().spec["template"]["spec"]["initContainers"]
    assert init["name"] == delivery.NAME
