"""Tests a workload's life, from checks and refusals to ends, deletion, drains and the TTL."""

from itertools import permutations

import pytest

from hyperfed_hub.assignments.manifests import Intent
from hyperfed_hub.model.records import Stage
from hyperfed_hub.model.reports import ChildReport, Presence, Report
from tests.hub.builders import annotated, auto, gang, job
from tests.hub.world import World


def test_case_a_job_is_applied_again_while_its_old_pods_terminate():
    world = World(job(), a=1)
    [(member, old)] = world.attempts()
    member.removes = False
    world.delete("job")
    world.apply(job())
    assert not world.placement().children
    member.removes = True
    world.settle()
    world.state.report(
        "a", Report(children={old: ChildReport(old, Presence.PRESENT, phase="Failed")})
    )
    world.settle()
    assert (world.phase(), world.runs()) == ("Running", [("job", 1)])


@pytest.mark.parametrize("watched", [True, False])
def test_case_a_child_with_a_ttl_of_zero_runs_once(watched):
    world = World(job(ttlSecondsAfterFinished=0), a=1)
    assert "ttlSecondsAfterFinished" not in world.manifests()["a"]["spec"]
    if not watched:
        world.disconnect("a")
    world.finish()
    world.restart()
    world.reconnect("a")
    assert (world.phase(), world.runs(), world.attempts()) == ("Completed", [("job", 1)], [])
    assert world.status()["succeeded"] == 1


@pytest.mark.parametrize(("phase", "left"), [("Completed", 0), ("Failed", 0), ("Aborted", 1)])
def test_the_ttl_removes_the_object_on_time_and_survives_a_restart(phase, left):
    world = World(job(ttlSecondsAfterFinished=60), a=1)
    world.finish(phase=phase)
    world.restart()
    world.wait(59)
    assert world.attempts()
    assert world.scheduler.next_timer == (None if left else world.now + 1)
    world.wait(1)
    assert len(world.attempts()) == left


def test_case_a_completed_child_is_deleted_in_the_member():
    world = World(gang(children=3), a=3)
    world.finish(child="job-g-1")
    [(member, id_)] = world.attempts(child="job-g-1")
    member.delete(id_)
    world.settle()
    world.finish()
    assert (world.phase(), len(world.runs())) == ("Completed", 3)


def test_case_a_running_child_is_deleted_in_the_member():
    world = World(job(), job("next"), a=1)
    [(member, id_)] = world.attempts()
    member.delete(id_)
    world.settle()
    assert (world.running(), world.runs()) == ({"a": 1}, [("job", 1), ("job", 2)])
    assert "Deleted: job: someone deleted it in a; it runs again as attempt 2" in world.events()


def test_case_a_child_ends_and_is_deleted_while_its_agent_is_down():
    world = World(job(), a=1)
    world.disconnect("a")
    world.finish()
    [(member, id_)] = world.attempts()
    member.delete(id_)
    world.reconnect("a")
    assert (world.phase(), world.runs()) == ("Failed", [("job", 1)])
    assert world.status()["state"]["reason"] == "OutcomeUnknown"


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_case_no_condition_until_all_children_have_ended(order):
    world = World(gang(children=3), a=3)
    for index in order:
        assert "conditions" not in world.status()
        world.finish(child=f"job-g-{index}", phase="Failed" if index == 1 else "Completed")
    [condition] = world.status()["conditions"]
    assert (condition["type"], condition["reason"]) == ("Failed", "SomeChildVCJobsUnsuccessful")
    assert condition["message"].startswith(
        "job-g-1 (Failed) did not complete; 2 Completed, 1 Failed"
    )


def test_case_admission_rejects_a_child_and_another_cluster_is_tried():
    world = World(a=1, b=2)
    world.members["a"].refusal = "no such image"
    world.apply(job())
    assert world.running() == {"b": 1}
    assert "Refused: a refused job: no such image" in world.events()


def test_case_a_name_is_taken_by_someone_elses_job():
    world = World(a=2, b=1)
    world.members["a"].foreign = {"job-g-0"}
    world.apply(gang())
    assert [c["cluster"] for c in world.status()["children"]] == ["b", "a"]
    assert not any(order.intent is Intent.REMOVE for order in world.orders("a"))


@pytest.mark.parametrize("workload", [gang(), auto(2)], ids=["fixed", "auto"])
def test_a_refusal_keeps_the_whole_gang_out_until_a_dry_run_passes(workload):
    world = World(a=1, b=1)
    world.members["b"].refusal = "denied"
    world.apply(workload)
    assert (world.runs(), world.state.quota.used) == ([], {})
    assert world.reasons()["b"][0].endswith(": denied")
    world.members["b"].refusal = ""
    world.settle()
    assert (world.running(), world.placement().refusals) == ({"a": 1, "b": 1}, ())


def test_an_optional_child_does_not_start_before_its_gang_has_passed_the_check():
    world = World(job("other"), a=1, b=2)
    world.members["b"].speaks = False
    world.apply(gang(children=3, minAvailable=2))
    world.finish("other")
    assert [child.stage for child in world.placement().children.values()] == [Stage.CHECKING] * 3
    assert not world.runs()


def test_a_check_gives_up_a_cluster_that_goes_away():
    world = World(a=2, b=3)
    world.members["a"].speaks = False
    world.apply(gang())
    world.disconnect("a")
    world.settle()
    assert world.running() == {"b": 2}


def test_case_a_job_is_deleted_while_its_cluster_is_offline():
    world = World(gang(), a=1, b=1)
    world.disconnect("a")
    world.delete("job")
    world.restart()
    world.settle()
    assert world.running() == {"a": 1}
    world.reconnect("a")
    assert (world.attempts(), world.stored) == ([], {})


def test_a_removed_cluster_leaves_no_tombstone():
    world = World(job(), a=1)
    world.disconnect("a")
    world.delete("job")
    world.delete("a")
    assert not world.stored


def test_case_a_hub_with_an_empty_database_deletes_nothing():
    world = World(job(), a=1)
    world.remove("job")
    world.stored, world.records = {}, {}
    world.restart()
    world.apply(job("next"))
    assert (world.running(), world.orders("a")) == ({"a": 1}, [])


def test_a_silent_cluster_and_a_restart_change_nothing():
    world = World(gang(), job("waits"), a=1, b=1)
    writes = world.writes
    world.disconnect("a")
    world.restart()
    world.wait(10**6)
    world.reconnect("a")
    assert world.writes == writes


def test_a_success_that_races_a_suspension_wins():
    world = World(job(), a=1)
    [(member, id_)] = world.attempts()
    member.finish(id_)
    member.removes = False
    world.put(annotated(job(), suspend="true"))
    world.decide()
    world.settle()
    member.removes = True
    world.apply(job())
    assert (world.phase(), world.runs()) == ("Completed", [("job", 1)])


def test_a_cordon_keeps_what_runs_and_a_drain_moves_it():
    world = World(job(), a=2, b=3)
    world.configure("a", unschedulable=True)
    world.apply(job("next"))
    assert (world.running(), world.running("next")) == ({"a": 1}, {"b": 1})
    world.configure("a", draining=True)
    assert (world.running(), world.runs()) == ({"b": 1}, [("job", 1), ("job", 2)])


@pytest.mark.parametrize(("spec", "left"), [({}, {}), ({"minAvailable": 1}, {"b": 1})])
def test_a_drain_takes_the_whole_gang_only_below_its_minimum(spec, left):
    world = World(gang(**spec), a=1, b=1)
    world.configure("a", draining=True)
    assert world.running() == left
    assert world.reasons()["a"] == ("is being drained", False)


def test_a_drained_split_is_split_anew():
    world = World(auto(4), a=4, b=3, c=2)
    world.configure("a", draining=True)
    assert world.running() == {"b": 3, "c": 1}


def test_groups_without_children_complete_at_once():
    assert World(gang(children=0)).phase() == "Completed"
