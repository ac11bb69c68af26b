"""Tests recycling, start timeouts and gangs that can't recover.

Every delay is ten virtual minutes.
"""

import pytest

from tests.hub import builders as b
from tests.hub import kinds
from tests.hub.world import World

DELAY = 600
FIRST, SECOND, THIRD = (f"job-g-{index}" for index in range(3))


def attempts(world):
    return sorted(id_[1:] for _, id_ in world.attempts())


def restarts(world):
    return world.status()["gang"]["restarts"]


def said(world, reason):
    return [event for event in world.events() if event.startswith(reason)]


def test_a_breach_recycles_the_whole_gang_after_the_delay_and_not_before():
    world = World(b.gang(), a=1, b=1)
    world.crash(FIRST)
    assert world.status()["gang"]["minAvailableBreached"]
    assert world.scheduler.next_timer <= world.now + DELAY
    world.wait(DELAY - 1)
    assert attempts(world) == [(FIRST, 1), (SECOND, 1)]

    world.wait(1)
    assert attempts(world) == [(FIRST, 2), (SECOND, 2)]
    assert world.status()["gang"] == {
        "minAvailableBreached": False,
        "restarts": 1,
        "recycleInFlight": False,
    }
    assert f"{FIRST} had too few pods available for 10 min" in said(world, "Recycled")[0]


@pytest.mark.parametrize(
    ("annotations", "second"),
    [({}, 1), ({"group_min_available": "g=2"}, 1), ({"group_min_available": "g=3"}, 2)],
)
def test_a_child_is_recycled_alone_if_its_group_and_the_gang_hold(annotations, second):
    world = World(b.annotated(b.gang(children=3, minAvailable=2), **annotations), a=3)
    world.crash(FIRST)
    world.wait(DELAY)
    assert attempts(world) == [(FIRST, 2), (SECOND, second), (THIRD, second)]


def test_a_completed_child_is_available_and_is_never_recycled():
    world = World(b.gang(), a=2)
    world.finish(child=FIRST)
    world.wait(2 * DELAY)
    assert restarts(world) == 0
    world.crash(SECOND)
    world.wait(DELAY)
    assert world.runs() == [(FIRST, 1), (SECOND, 1), (SECOND, 2)]


def test_a_success_that_races_the_recycle_wins():
    world = World(b.gang(), a=2)
    world.crash(FIRST)
    world.members["a"].removes = False
    world.wait(DELAY)
    world.finish(child=SECOND)
    world.members["a"].removes = True
    world.settle()
    assert world.runs() == [(FIRST, 1), (FIRST, 2), (SECOND, 1)]


def test_the_clock_survives_a_restart_of_the_hub():
    world = World(b.gang(), a=2)
    world.crash(FIRST)
    world.wait(DELAY - 1)
    world.restart()
    world.decide()
    world.wait(1)
    assert restarts(world) == 1


def test_recovery_gives_the_next_breach_a_full_delay():
    world = World(b.gang(), a=2)
    for _ in range(3):
        world.crash(FIRST)
        world.wait(DELAY - 1)
        world.crash(FIRST, 0)
    assert restarts(world) == 0


def test_a_silent_cluster_causes_no_recycle():
    world = World(b.gang(), a=1, b=1)
    world.crash(FIRST)
    world.disconnect(world.placement().children[FIRST].cluster)
    world.wait(10 * DELAY)
    assert restarts(world) == 0


def test_a_recycled_gang_keeps_its_room_from_work_that_waits():
    world = World(b.gang(), a=2)
    world.wait(1)
    world.apply(b.job("eager"))
    for _ in range(2):
        world.crash(FIRST)
        world.wait(DELAY)
    assert "starts again at" in world.why()["message"]
    world.wait(10)
    assert (world.running(), world.running("eager")) == ({"a": 2}, {})


def test_a_recycled_child_prefers_its_cluster_and_moves_if_it_does_not_fit():
    world = World(b.job(), a=4)
    world.join("tighter", 1)
    world.crash()
    world.wait(DELAY)
    assert world.running() == {"a": 1}
    world.crash()
    world.occupy("a", 8)
    world.wait(DELAY)
    world.wait(10)
    assert world.running() == {"tighter": 1}


def test_restarts_back_off_until_the_budget_is_spent():
    world = World(b.gang(), a=2)
    for backoff in (0, 10, 20):
        world.crash(FIRST)
        world.wait(DELAY)
        if backoff:
            world.wait(backoff - 1)
            assert not world.running()
            world.wait(1)
        assert world.running() == {"a": 2}
    world.crash(FIRST)
    world.wait(DELAY)
    assert world.phase() == "Failed"
    assert "RestartLimitReached" in world.status()["conditions"][0]["message"]
    assert not world.attempts()


def test_an_hour_of_health_resets_the_count():
    world = World(b.job(), a=1)
    world.crash()
    world.wait(DELAY)
    world.wait(3599)
    assert restarts(world) == 1
    world.wait(1)
    assert restarts(world) == 0


def test_suspension_and_drain_cost_no_restart():
    world = World(b.job(), a=1, b=1)
    world.apply(b.annotated(b.job(), suspend="true"))
    world.wait(2 * DELAY)
    world.apply(b.job())
    world.configure("a", draining=True)
    assert (world.running(), restarts(world)) == ({"b": 1}, 0)


def start_broken(world, manifest):
    member = world.members["a"]
    member.speaks = False
    world.apply(manifest)
    world.crash()
    member.speaks = True
    world.settle()


def test_an_attempt_that_never_was_healthy_goes_by_start_timeout_and_costs_a_restart():
    world = World(a=1)
    start_broken(world, b.annotated(b.job(), termination_delay="1s"))
    world.wait(DELAY - 1)
    assert world.status()["children"][0]["breachReason"] == "InsufficientReadyPods"
    assert restarts(world) == 0
    world.wait(1)
    assert restarts(world) == 1


def test_no_second_recycle_begins_while_one_is_in_flight():
    world = World(b.annotated(b.gang(), termination_delay="10s"), a=1, b=1)
    slow = world.members[world.placement().children[SECOND].cluster]
    slow.binds = False
    world.crash(FIRST)
    world.wait(10)
    assert world.status()["gang"]["recycleInFlight"]
    world.crash(FIRST)
    world.wait(100)
    assert restarts(world) == 1


def test_a_gang_that_never_fitted_writes_nothing():
    world = World(b.gang(), a=1)
    for _ in range(10):
        world.wait(DELAY)
    assert world.writes == 0


def test_a_recycled_gang_that_cannot_start_again_is_recycled_once():
    world = World(b.gang(), a=2)
    world.crash(FIRST)
    world.occupy("a", 8, nodes=1)
    world.wait(DELAY)
    writes = world.writes
    for _ in range(10):
        world.wait(DELAY)
    assert (world.writes, restarts(world), world.phase()) == (writes, 1, "Pending")


def test_half_a_gang_is_released_when_other_tenants_take_the_rest():
    world = World(a=1, b=1)
    world.members["b"].binds = False
    world.apply(b.gang())
    world.wait(DELAY - 1)
    assert world.running() == {"a": 1}
    world.wait(1)
    assert (world.running(), restarts(world)) == ({}, 0)
    assert "is avoided until" in world.reasons()["b"][0]

    for avoided in (DELAY, 2 * DELAY):
        world.wait(avoided - 1)
        assert not world.attempts()
        world.wait(1)
        assert world.running() == {"a": 1}
        world.wait(DELAY)


def test_a_child_that_does_not_start_stays_without_its_reservation_until_it_can_move():
    world = World(a=1)
    world.members["a"].binds = False
    world.apply(b.job())
    world.wait(DELAY)
    assert attempts(world) == [("job", 1)]
    world.apply(b.job("next"))
    assert world.attempts("next")
    world.delete("next")
    writes = world.writes
    world.wait(10 * DELAY)
    assert world.writes == writes

    world.join("b", 1)
    world.wait(10)
    assert world.running() == {"b": 1}


def test_the_rest_of_a_gang_is_withdrawn_when_a_part_finds_no_room():
    world = World(b.gang(), a=1, b=1)
    world.configure("a", unschedulable=True)
    [(member, id_)] = [pair for pair in world.attempts() if pair[0] is world.members["a"]]
    member.delete(id_)
    world.settle()
    world.wait(DELAY - 1)
    assert world.running() == {"b": 1}
    world.wait(1)
    assert not world.running()


def test_a_scale_up_that_does_not_fit_harms_nothing_that_runs():
    world = World(b.gang(), a=2)
    world.apply(b.gang(children=3))
    world.wait(10 * DELAY)
    assert attempts(world) == [(FIRST, 1), (SECOND, 1)]
    assert not world.status()["gang"]["minAvailableBreached"]


def test_an_update_is_no_breach_until_it_has_had_its_time_to_start():
    def sized(pods):
        return b.annotated(b.job(pods=pods), termination_delay="10s")

    world = World(sized(1), a=2)
    world.members["a"].binds = False
    world.apply(sized(2))
    world.wait(DELAY - 1)
    assert not world.status()["gang"]["minAvailableBreached"]
    world.wait(1)
    assert world.status()["gang"]["minAvailableBreached"]


def test_a_gang_is_admitted_only_with_each_groups_minimum():
    groups = b.part("big", pods=2), b.part("small", children=2)
    job = b.annotated(b.hyperjob(*groups, name="job", minAvailable=2), group_min_available="big=1")
    world = World(job, a=1, b=1)
    assert not world.attempts()
    world.join("c", 2)
    assert world.running() == {"a": 1, "b": 1, "c": 2}


def test_survivors_are_stopped_once_the_minimum_is_out_of_reach():
    world = World(b.gang(children=3, minAvailable=2), a=3)
    world.finish(child=FIRST, phase="Failed")
    world.wait(2 * DELAY)
    assert world.running() == {"a": 2}
    world.finish(child=SECOND, phase="Terminated")
    world.wait(DELAY - 1)
    assert world.running() == {"a": 1}
    world.wait(1)
    assert (world.running(), world.phase()) == ({}, "Failed")
    assert world.status()["children"][2]["reason"] == "MinAvailableUnreachable"


@pytest.mark.parametrize(("needed", "phase"), [("1", "Completed"), ("2", "Failed")])
def test_min_success_decides_the_outcome(needed, phase):
    world = World(b.annotated(b.gang(minAvailable=1), min_success=needed), a=2)
    world.finish(child=FIRST, phase="Failed")
    world.finish()
    assert world.phase() == phase


def test_a_policys_application_failover_sets_the_delay_and_moves_the_job():
    failover = {"application": {"decisionConditions": {"tolerationSeconds": 30}}}
    policy = b.policy(
        spec={"failover": failover, "propagateDeps": True}, replicaScheduling=b.AGGREGATED
    )
    world = World(policy, b.job(), a=1, b=1)
    [before] = world.running()
    world.crash()
    world.wait(30)
    assert set(world.running()) == {"a", "b"} - {before}


def test_children_that_must_make_up_for_a_failed_one_start_together():
    job = b.gang("job", 3, 1, minAvailable=2)
    world = World(job, a=3)
    member, first = world.attempts("job")[0]
    member.finish(first, "Failed")
    world.settle()
    world.apply(b.annotated(job, suspend="true"))
    world.occupy("a", 8, 2)
    world.apply(b.annotated(job, suspend="false"))
    assert not any(child.placed for child in world.placement().children.values())
    assert "must start together" in world.why()["message"]
    world.occupy("a", 0, 1)
    assert sum(child.placed for child in world.placement().children.values()) == 2


def test_a_job_that_ends_while_in_breach_has_not_recovered():
    world = World(b.job(), a=1)
    world.crash()
    [(member, id_)] = world.attempts()
    member.finish(id_, "Terminating")
    world.settle()
    assert (len(said(world, "MinAvailableBreached")), said(world, "Recovered")) == (1, [])


def test_a_batch_job_whose_crashing_pod_is_deleted_has_not_recovered():
    world = kinds.KindWorld(kinds.batch_job(parallelism=1), a=1)
    world.crash()
    world.show("main", terminating=1)
    assert (len(said(world, "MinAvailableBreached")), said(world, "Recovered")) == (1, [])
