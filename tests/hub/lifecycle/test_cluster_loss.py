"""Tests silent, evicted and tainted clusters, and restored backups, in virtual time."""

from dataclasses import replace

import pytest

from hyperfed.kinds.workload import read_workload
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed_hub.lifecycle.restoring import restored_object, restored_placement
from hyperfed_hub.model.reports import Report
from hyperfed_hub.status.cluster_status import cluster_status
from hyperfed_services.store import format as fmt
from hyperfed_services.wire import agent_messages
from tests.hub import builders as b
from tests.hub.world import World

TIMEOUT = 300
FENCE_WAIT = TIMEOUT * 1.02 + 30 + 22 + 0.1


def on_a(mode, *objects, **others):
    world = World(*objects, b.annotated(b.job(), on_cluster_loss=mode), a=1, **others or {"b": 2})
    assert world.running() == {"a": 1}
    world.disconnect("a")
    world.settle()
    return world


def purging(mode):
    return b.policy(spec={"failover": {"cluster": {"purgeMode": mode} if mode else {}}})


@pytest.mark.parametrize("workload", [b.job(), b.auto(1)], ids=["plain", "auto"])
@pytest.mark.parametrize(
    ("mode", "fence", "wait"),
    [("Directly", TIMEOUT, FENCE_WAIT), ("Gracefully", 0, TIMEOUT), (None, 0, TIMEOUT)],
)
def test_a_policy_that_purges_directly_fences(workload, mode, fence, wait):
    world = World(purging(mode), a=1, b=2)
    world.put(workload)
    world.decide()
    [order] = world.orders("a")
    assert (order.about.fence, order.about.fence_pending) == (fence, False)
    world.settle()
    world.disconnect("a")
    world.settle()
    world.wait(wait - 1)
    assert len(world.runs()) == 1
    world.wait(2)
    assert len(world.runs()) == 2


def test_a_running_jobs_fence_follows_the_policy_without_a_restart():
    world = World(b.job(), a=1)
    for rule, fence in (
        (purging("Directly"), TIMEOUT),
        (b.policy("closer", b.selecting(name="job")), 0),
    ):
        world.apply(rule)
        assert [order.about.fence for order in world.orders("a")] == [fence]
    world.delete("closer")
    assert world.placement().children["job"].fence_wait == pytest.approx(FENCE_WAIT)
    world.delete("policy")
    assert (world.placement().children["job"].fence, world.runs()) == (0, [("job", 1)])


def test_a_jobs_own_mode_comes_before_its_policys():
    world = on_a("Wait", purging("Directly"))
    world.wait(100 * TIMEOUT)
    assert (world.runs(), world.placement().children["job"].fence) == ([("job", 1)], 0)


def test_wait_moves_nothing():
    world = on_a("Wait")
    world.wait(100 * TIMEOUT)
    assert world.runs() == [("job", 1)]


def test_failover_moves_the_job_and_removes_the_old_copy_when_the_cluster_returns():
    world = on_a("Failover")
    world.wait(TIMEOUT - 1)
    assert world.running() == {"a": 1}
    world.wait(1)
    assert world.running() == {"a": 1, "b": 1}
    world.reconnect("a")
    assert world.running() == {"b": 1}
    assert world.status()["gang"]["restarts"] == 0


def test_failover_with_nowhere_to_go_says_so_once_and_moves_when_room_appears():
    world = on_a("Failover", b=0)
    world.wait(TIMEOUT)
    assert "nowhere to go" in world.why()["message"]
    writes = world.writes
    world.wait(TIMEOUT)
    assert world.writes == writes
    world.join("c", 1)
    world.wait(10)
    assert world.running()["c"] == 1


def test_the_hubs_own_downtime_does_not_count():
    world = on_a("Failover")
    world.now += 10 * TIMEOUT
    world.state.restart_clocks()
    world.settle()
    world.wait(TIMEOUT - 1)
    assert world.running() == {"a": 1}
    world.wait(1)
    assert "b" in world.running()


def test_when_most_clusters_go_silent_at_once_nothing_fails_over():
    world = on_a("Failover", b=2, c=2)
    world.disconnect("c")
    world.settle()
    world.wait(10 * TIMEOUT)
    assert world.running() == {"a": 1}
    assert "most clusters" in world.why()["message"]
    world.reconnect("c")
    world.wait(60)
    assert len(world.runs()) == 2


def test_fence_waits_for_the_lease_and_a_margin_from_the_last_heartbeat():
    world = on_a("Fence")
    world.wait(200)
    world.state.heartbeat("a", world.now)
    world.wait(FENCE_WAIT - 1)
    assert world.runs() == [("job", 1)]
    world.wait(2)
    assert world.runs() == [("job", 1), ("job", 2)]


def test_a_fence_that_the_agent_has_not_confirmed_is_not_relied_on():
    world = on_a("Wait")
    world.apply(b.annotated(b.job(), on_cluster_loss="Fence"))
    world.wait(10 * TIMEOUT)
    assert world.runs() == [("job", 1)]
    world.reconnect("a")
    world.disconnect("a")
    world.wait(FENCE_WAIT + 1)
    assert len(world.runs()) == 2


def test_a_cluster_that_dies_during_a_removal_holds_the_job_up_only_until_the_timeout():
    world = on_a("Failover")
    world.configure("a", draining=True)
    assert world.runs() == [("job", 1)]
    world.wait(TIMEOUT)
    assert "b" in world.running()


def test_eviction_and_removal_queue_a_silent_clusters_work_again():
    evicted, removed = on_a("Wait"), on_a("Wait")
    evicted.configure("a", evicted=True)
    removed.delete("a")
    assert evicted.running()["b"] == removed.running()["b"] == 1
    assert not removed.placement().tombstones


def test_evicting_a_cluster_that_answers_leaves_no_two_copies():
    world = World(b.job(), a=1, b=2)
    world.members["a"].removes = False
    world.configure("a", evicted=True)
    assert world.running() == {"a": 1}


@pytest.mark.parametrize(
    ("toleration", "stays"),
    [(None, 0), ({"tolerationSeconds": 60}, 60), ({}, None)],
    ids=["untolerated", "for a minute", "for ever"],
)
def test_a_no_execute_taint_evicts_when_its_toleration_ends(toleration, stays):
    tolerated = {"key": "repair", "operator": "Exists", "effect": "NoExecute"}
    tolerations = [] if toleration is None else [tolerated | toleration]
    policy = b.policy(clusterTolerations=tolerations, replicaScheduling=b.AGGREGATED)
    world = World(policy, b.job(), a=1, b=1)
    world.configure("a", taints=[{"key": "repair", "effect": "NoExecute"}])
    if stays:
        world.wait(stays - 1)
        assert world.running() == {"a": 1}
    world.wait(1 if stays is not None else 10 * TIMEOUT)
    assert world.running() == {"a" if stays is None else "b": 1}


def backup(world):
    return dict(world.objects), dict(world.records)


def restore(world, objects, records):
    world.objects = {ref: (restored_object(obj), at) for ref, (obj, at) in objects.items()}
    world.records = {
        obj["metadata"]["uid"]: restored_placement(
            read_workload(obj), records.get(obj["metadata"]["uid"])
        )
        for obj, _ in world.objects.values()
        if obj["kind"] in ("Job", "HyperJob")
    }
    world.stored = {uid: fmt.encode_placement(record) for uid, record in world.records.items()}
    world.restart()
    world.settle()


def test_a_restored_hub_adopts_the_highest_attempt_wherever_it_runs():
    world = World(b.job(), a=1, b=2)
    saved = backup(world)
    world.configure("a", draining=True)
    restore(world, *saved)
    world.wait(3600)
    assert (world.running(), world.runs()) == ({"b": 1}, [("job", 1), ("job", 2)])
    assert world.phase() == "Running"
    world.finish()
    assert world.phase() == "Completed"


def test_a_restored_suspension_or_drain_stops_nothing():
    world = World(b.annotated(b.job(), suspend="true"), a=1)
    world.configure("a", draining=True)
    saved = backup(world)
    world.configure("a")
    world.apply(b.job())
    restore(world, *saved)
    assert (world.running(), world.phase()) == ({"a": 1}, "Running")


def test_a_restored_job_that_no_member_holds_is_suspended_until_it_is_resumed():
    world = World(b.job(), a=0)
    saved = backup(world)
    world.delete("job")
    world.members["a"].nodes["n"] = replace(b.node(), name="n")
    restore(world, *saved)
    world.wait(3600)
    assert (world.runs(), world.phase()) == ([], "Suspended")
    assert "restored" in world.why()["message"]
    world.apply(b.annotated(b.job(), suspend="false"))
    assert world.running() == {"a": 1}


def test_a_cluster_that_died_long_ago_makes_no_majority_after_a_restart():
    world = on_a("Failover", b=2, c=2)
    world.disconnect("c")
    world.restart()
    world.state.members["c"].lost_at = world.now - 900
    world.settle()
    world.wait(TIMEOUT)
    assert "b" in world.running()


def test_an_automatic_split_that_is_lost_whole_splits_anew():
    world = World(b.annotated(b.auto(3), on_cluster_loss="Failover"), a=3, b=2, c=2)
    world.disconnect("a")
    world.settle()
    world.wait(TIMEOUT)
    world.reconnect("a")
    assert world.running() == {"b": 2, "c": 1}
    assert world.runs() == [("job-g-0", 1), ("job-g-0", 2), ("job-g-1", 2)]


def test_a_job_applied_again_after_the_hub_lost_it_waits_for_its_stray():
    world = World(a=1, b=1)
    saved = backup(world)
    world.apply(b.gang(children=1))
    [(member, stray)] = world.attempts()
    restore(world, *saved)
    world.apply(b.gang(children=1))
    assert "would run twice: a has a job-g-0" in world.why()["message"]
    member.delete(stray)
    world.settle()
    assert world.running() == {"a": 1}


def test_application_failover_does_not_keep_a_job_off_its_only_cluster():
    failover = {"application": {"decisionConditions": {"tolerationSeconds": 30}}}
    spec = {"failover": failover, "propagateDeps": True}
    world = World(b.policy(spec=spec, clusterAffinity=b.only("a")), b.job(), a=1, b=1)
    world.crash()
    world.wait(30)
    assert (world.running(), len(world.runs())) == ({"a": 1}, 2)


def test_a_late_success_wins_although_attempts_were_refused_since():
    world = on_a("Failover")
    world.members["b"].refusal = "not here"
    world.wait(TIMEOUT)
    assert world.placement().refusals
    world.members["a"].removes = False
    world.finish()
    world.reconnect("a")
    assert (world.phase(), world.runs()) == ("Completed", [("job", 1)])


def test_a_cluster_that_refuses_its_agents_journal_keeps_its_jobs_and_gets_no_more():
    world = World(b.annotated(b.job(gpus=1), on_cluster_loss="Failover"), a=1, b=2)
    assert world.running() == {"a": 1}
    member, told = world.members["a"], pb.Report(member={"journal_trouble": "has no room"})
    agent_messages.add_part(report := Report(), told)
    member.info = replace(member.info, journal_trouble=report.info.journal_trouble)
    member.sent = None
    world.wait(2 * TIMEOUT)
    world.apply(b.job("next", gpus=1))
    assert (len(world.runs()), world.running(), world.running("next")) == (1, {"a": 1}, {"b": 1})
    [condition] = cluster_status(world.state.members["a"], {}, 0)["conditions"]
    assert (condition["reason"], condition["message"]) == ("Degraded", "its agent has no room")
