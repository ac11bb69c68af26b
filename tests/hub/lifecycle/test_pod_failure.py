"""With `on-pod-failure: Fail`, a failing command runs once, and a disrupted one runs again."""

from dataclasses import replace

import pytest

from hyperfed.bundles.delivery import UNSUITED_IMAGE
from hyperfed_hub.model.reports import TaskReport
from tests.hub import builders as b
from tests.hub.world import World


def training(workload=None, **options):
    """By default it is a process group with one pod in each of two clusters."""
    world = World()
    for name in "ab":
        world.join(name, 1 if workload is None else 3, network="fabric")
    workload = workload or b.auto(2, plugins={"pytorch": []})
    world.apply(b.annotated(workload, on_pod_failure="Fail", **options))
    assert world.phase() == "Running"
    return world


def fail_in(world, *clusters):
    for member in map(world.members.get, clusters):
        for id_ in member.jobs:
            member.finish(id_, "Failed")
    world.settle()


def disrupt(world, cluster):
    member = world.members[cluster]
    report_on, hit = member._report_on, set(member.jobs)
    member._report_on = lambda id_, job: replace(report_on(id_, job), disrupted=id_ in hit)


def lose_node(world, cluster):
    nodes = world.members[cluster].nodes
    nodes[f"{cluster}-0"] = replace(nodes[f"{cluster}-0"], ready=False)


def assert_failed_once(world):
    assert world.status()["conditions"][0]["reason"] == "PodFailed"
    assert ({attempt for _, attempt in world.runs()}, world.running()) == ({1}, {})
    assert {child["attempt"] for child in world.status()["children"]} == {1}


def assert_runs_again(world, cause):
    assert (world.phase(), world.status()["gang"]["restarts"]) == ("Running", 1)
    assert {id_.attempt for _, id_ in world.attempts()} == {2}
    assert any(event.startswith("Recycled") and cause in event for event in world.events())


def test_when_all_pods_have_failed_it_ends_at_once_and_keeps_them():
    world = training()
    fail_in(world, "a", "b")
    assert_failed_once(world)
    assert len(world.attempts()) == 2


def test_pods_that_hang_are_stopped_within_seconds_also_by_a_new_hub():
    world = training()
    fail_in(world, "a")
    world.restart()
    world.wait(3)
    assert_failed_once(world)


def test_one_failed_pod_of_a_child_is_enough():
    world = training(b.job(pods=2))
    [(member, id_)] = world.attempts()
    name = member.jobs[id_].child.template.pod_sets()[0].name
    member.jobs[id_].tasks = {name: TaskReport(name, running=1, bound=1, failed=1)}
    world.settle()
    world.wait(3)
    assert_failed_once(world)


def test_an_evicted_pod_of_a_plain_job_runs_again():
    world = training(b.job())
    disrupt(world, "a")
    fail_in(world, "a")
    assert_runs_again(world, "evicted or deleted")
    fail_in(world, "a")
    assert world.status()["conditions"][0]["reason"] == "PodFailed"


def test_a_disruption_counts_although_the_peers_failure_is_reported_first():
    world = training()
    fail_in(world, "a")
    disrupt(world, "b")
    world.wait(1)
    assert_runs_again(world, "b has evicted or deleted a pod")


@pytest.mark.parametrize("noticed_after", [0, 20])
def test_a_lost_node_counts_although_the_peers_notice_it_first(noticed_after):
    world = training()
    world.join("c", 1, network="fabric")
    world.members["b"].removes = False
    fail_in(world, "a")
    world.wait(noticed_after)
    assert not world.status().get("conditions")
    lose_node(world, "b")
    world.members["b"].removes = True
    world.wait(3)
    assert_runs_again(world, "node b-0 of b isn't ready")


@pytest.mark.parametrize("away", [30, 60])
def test_a_silent_cluster_counts_only_after_a_while(away):
    world = training()
    world.disconnect("b")
    fail_in(world, "a")
    world.wait(away)
    world.reconnect("b")
    if away < 60:
        assert_failed_once(world)
    else:
        assert_runs_again(world, "b doesn't answer")


def test_disruptions_count_against_max_restarts():
    world = training(max_restarts="0")
    disrupt(world, "b")
    fail_in(world, "a")
    assert "RestartLimitReached" in world.status()["conditions"][0]["message"]


def test_a_preemption_by_the_hub_costs_nothing():
    world = training()
    world.apply(b.priority_class("high", 10), b.job("urgent", priorityClassName="high"))
    world.finish("urgent")
    assert (world.phase(), world.status()["gang"]["restarts"]) == ("Running", 0)
    world.finish()
    assert world.phase() == "Completed"


def test_an_image_that_cant_take_the_workdir_keeps_its_own_explanation():
    world = training()
    member = world.members["a"]
    report_on, why = member._report_on, {"reason": UNSUITED_IMAGE, "message": "it has no sh"}
    member._report_on = lambda id_, job: replace(report_on(id_, job), **why)
    fail_in(world, "a")
    world.wait(30)
    status = world.status()
    assert status["phase"] == "Failed"
    assert "it has no sh" in [child["message"] for child in status["children"]]
