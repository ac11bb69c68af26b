"""With `on-pod-failure: Fail`, a failing command runs once, and a disrupted one runs again."""

from dataclasses import replace

import pytest

from hyperfed.bundles.delivery import UNSUITED_IMAGE
from hyperfed_hub.lifecycle.restoring import restored_placement
from hyperfed_hub.model.reports import KueueState, TaskReport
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


def amend(world, cluster, **fields):
    """The cluster's agent says so of the attempts that it has now."""
    member = world.members[cluster]
    report_on, hit = member._report_on, set(member.jobs)
    member._report_on = lambda id_, job: replace(
        report_on(id_, job), **(fields if id_ in hit else {})
    )


def disrupt(world, cluster):
    amend(world, cluster, disrupted=True)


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
    amend(world, "a", reason=UNSUITED_IMAGE, message="it has no sh")
    fail_in(world, "a")
    world.wait(30)
    status = world.status()
    assert status["phase"] == "Failed"
    assert "it has no sh" in [child["message"] for child in status["children"]]


def test_a_job_past_its_own_deadline_fails_although_its_pods_were_deleted():
    world = training(b.job())
    amend(world, "a", disrupted=True, reason="DeadlineExceeded")
    fail_in(world, "a")
    assert (world.phase(), len(world.runs())) == ("Failed", 1)


def test_silence_counts_from_its_beginning():
    world = training()
    world.disconnect("b")
    world.settle()
    world.wait(600)
    fail_in(world, "a")
    world.reconnect("b")
    assert_runs_again(world, "b doesn't answer")


@pytest.mark.parametrize(
    "take_away",
    [
        lambda world: world.members["b"].delete(*world.members["b"].jobs),
        lambda world: world.configure("b", draining=True),
        lambda world: world.remove("b"),
    ],
    ids=["deleted", "drained", "removed"],
)
def test_a_rank_that_fails_after_the_hub_has_replaced_its_peer_runs_again(take_away):
    world = World(a=1, b=1)
    world.apply(b.annotated(b.gang(plugins={"env": []}, minAvailable=1), on_pod_failure="Fail"))
    world.join("c", 1)
    take_away(world)
    world.settle()
    world.restart()
    world.wait(600)
    fail_in(world, "a")
    world.wait(3)
    assert (world.phase(), world.status()["gang"]["restarts"]) == ("Running", 1)
    fail_in(world, *world.running())
    assert world.status()["conditions"][0]["reason"] == "PodFailed"


def test_a_peers_cluster_that_is_removed_after_the_failure_counts():
    world = training()
    world.join("c", 1, network="fabric")
    world.disconnect("b")
    fail_in(world, "a")
    world.delete("b")
    world.wait(3)
    assert (world.phase(), world.status()["gang"]["restarts"]) == ("Running", 1)


@pytest.mark.parametrize("disrupted", [False, True])
def test_an_eviction_by_kueue_costs_no_restart_although_the_peer_fails_first(disrupted):
    world = training()
    fail_in(world, "a")
    amend(world, "b", kueue=KueueState.EVICTED, reason="Preempted", disrupted=disrupted)
    world.wait(3)
    world.wait(30)
    assert (world.phase(), world.status()["gang"]["restarts"]) == ("Running", 0)


def test_a_child_that_is_suspended_in_its_member_stays_so_when_its_peer_fails():
    world = training()
    amend(world, "b", phase="Aborted", disrupted=True)
    fail_in(world, "a")
    world.wait(60)
    assert (world.phase(), len(world.runs())) == ("Suspended", 2)


def test_a_job_that_its_own_policy_aborts_for_a_failed_pod_fails():
    world = training(b.job())
    amend(world, "a", phase="Aborted")
    fail_in(world, "a")
    world.wait(3)
    assert_failed_once(world)


@pytest.mark.parametrize("disrupted", [False, True])
def test_a_failure_that_a_restored_hub_finds_is_judged_like_any(disrupted):
    world = training(b.job())
    uid = world.uids["job"]
    restored = restored_placement(world.state.workloads[uid], world.placement())
    world.state.set_placement(uid, restored)
    amend(world, "a", disrupted=disrupted)
    fail_in(world, "a")
    world.wait(3)
    if disrupted:
        assert_runs_again(world, "evicted or deleted")
    else:
        assert_failed_once(world)


def test_a_child_that_was_never_created_gives_its_room_and_quota_back():
    world = World(b.queue(gpus=16), a=1, b=1)
    world.members["b"]._create = lambda *_: None
    world.apply(b.annotated(b.gang(), on_pod_failure="Fail"))
    fail_in(world, "a")
    world.wait(3)
    assert world.phase() == "Failed"
    del world.members["b"]._create
    world.apply(b.gang("next"))
    assert world.phase("next") == "Running"
