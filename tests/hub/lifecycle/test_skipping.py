"""Every child of a workload runs, or is skipped for a reason that its status gives."""

import pytest

from hyperfed_hub.scheduler.scheduler import HOLD_AFTER
from tests.hub.builders import annotated, gang, hyperjob, job, part, queue
from tests.hub.world import World


def finish_all(world):
    for _ in range(40):
        if world.placement().outcome:
            return
        world.finish()
    raise AssertionError("it never ends")


def states(world):
    return [(child["phase"], child.get("reason")) for child in world.status()["children"]]


@pytest.mark.parametrize(("minimum", "nodes"), [(1, 1), (1, 4), (2, 2)])
def test_a_sweep_runs_every_child_however_few_fit_at_once(minimum, nodes):
    world = World(gang(children=30, minAvailable=minimum), a=nodes)
    finish_all(world)
    assert (world.phase(), states(world)) == ("Completed", [("Completed", None)] * 30)
    assert len(world.runs()) == 30


def test_a_sweep_waits_for_its_quota():
    world = World(queue(gpus=8), gang(children=3, minAvailable=1), a=3)
    finish_all(world)
    assert len(world.runs()) == 3


def test_a_failed_child_does_not_end_a_sweep():
    world = World(gang(children=3, minAvailable=1), a=1)
    world.finish()
    world.finish(phase="Failed")
    finish_all(world)
    assert (world.phase(), len(world.runs())) == ("Failed", 3)


def test_an_auto_group_runs_after_the_group_that_had_its_room():
    parts = part("first"), part("rest", pods=2, split="auto")
    world = World(hyperjob(*parts, name="job", minAvailable=1), a=1, b=1)
    finish_all(world)
    assert [key for key, _ in world.runs()] == ["job-first-0", "job-rest-0", "job-rest-1"]


def test_a_child_that_never_fits_keeps_the_job_waiting_and_says_so():
    world = World(hyperjob(part("small"), part("huge", pods=9), name="job", minAvailable=1), a=1)
    world.finish()
    assert world.phase() == "Pending"
    assert world.why()["message"].startswith("never fits this fleet as it is: job-huge-0 needs")


def test_the_rest_of_a_sweep_is_not_passed_for_ever():
    world = World(gang(children=2, pods=2, minAvailable=1), a=2)
    world.configure("a", unschedulable=True)
    world.finish()
    world.occupy("a", 8, 1)
    world.configure("a")
    world.apply(job("small"))
    world.occupy("a", 0)
    world.wait(HOLD_AFTER)
    world.apply(job("late"))
    assert world.running("late") == {}
    world.finish("small")
    assert world.running() == {"a": 2}


def test_nothing_more_starts_once_min_success_is_reached():
    world = World(annotated(gang(children=5, minAvailable=1), min_success="2"), a=2)
    world.finish(child="job-g-0")
    world.finish(child="job-g-1")
    assert (world.phase(), len(world.runs())) == ("Running", 3)
    world.finish()
    assert states(world) == [("Completed", None)] * 3 + [("Skipped", "MinSuccessReached")] * 2
    assert world.events()[-2:] == [
        "Skipped: 2 children never started, since min-success was reached",
        "Completed: 3 of 5 VCJobs completed; 2 had to",
    ]


def test_a_child_that_has_begun_runs_to_its_end_after_min_success():
    sweep = annotated(gang(children=2, minAvailable=1), min_success="1")
    world = World(sweep, a=2)
    world.finish(child="job-g-0")
    world.apply(annotated(sweep, suspend="true"))
    world.apply(sweep)
    world.finish()
    assert states(world) == [("Completed", None)] * 2


def test_the_children_that_a_failed_job_never_started_say_why():
    world = World(gang(children=3, minAvailable=2), a=2)
    world.finish(phase="Failed")
    assert (world.phase(), states(world)[2]) == ("Failed", ("Skipped", "WorkloadFailed"))


def test_a_child_that_runs_again_after_min_success_brings_no_others_with_it():
    world = World(annotated(gang(children=6, minAvailable=1), min_success="1"), a=1, b=1)
    keys = {child.cluster: child.key for child in world.placement().children.values()}
    world.finish(child=keys["a"])
    world.join("c", 4)
    world.configure("b", draining=True)
    world.finish()
    assert world.runs() == sorted([(keys["a"], 1), (keys["b"], 1), (keys["b"], 2)])
    assert world.phase() == "Completed"
