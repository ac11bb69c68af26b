"""A job that is suspended in its member hasn't ended, and goes on when it is resumed there."""

import pytest

from tests.hub import builders as b
from tests.hub import kinds as k
from tests.hub.kinds import KindWorld

FIRST, SECOND = "job-g-0", "job-g-1"


def suspend(world, phase="Suspended", child=None):
    [(member, id_)] = world.attempts(child=child)
    member.finish(id_, phase)
    job = member.jobs[id_]
    job.tasks = {s.name: k.TaskReport(s.name) for s in job.child.template.pod_sets()}
    world.settle()


def resume(world, child=None):
    [(member, id_)] = world.attempts(child=child)
    member.jobs[id_].end, member.jobs[id_].tasks = "", {}
    world.settle()


@pytest.mark.parametrize("make", [b.job, k.tfjob, k.batch_job, k.jobset, k.ray_cluster, k.ray_job])
def test_it_reads_suspended_for_as_long_as_it_is_and_then_runs(make):
    world = KindWorld(make(), a=2, b=2)
    suspend(world, "Aborted" if make is b.job else "Suspended")
    world.wait(7200)
    world.restart()
    world.wait(7200)
    assert world.phase() == "Suspended"
    assert world.why()["message"] == "is suspended in its cluster: job in a"
    resume(world)
    assert (world.phase(), world.runs()) == ("Running", [("job", 1)])
    assert [event.partition(":")[0] for event in world.events()[-2:]] == ["Suspended", "Resumed"]


def test_the_hub_can_queue_it_again():
    world = KindWorld(k.tfjob(), a=2)
    suspend(world)
    for word in ("true", "false"):
        world.apply(b.annotated(k.tfjob(), suspend=word))
    assert (world.phase(), world.runs()) == ("Running", [("job", 1), ("job", 2)])


@pytest.mark.parametrize("plugins", [{}, {"plugins": {"pytorch": []}}])
def test_a_gang_that_needs_it_frees_the_rest_until_it_is_resumed(plugins):
    world = KindWorld(b.gang(**plugins), a=2)
    suspend(world, child=FIRST)
    world.crash(SECOND)
    world.wait(601)
    world.wait(7200)
    assert (world.phase(), world.running()) == ("Suspended", {})
    assert world.runs() == [(FIRST, 1), (SECOND, 1)]
    resume(world, FIRST)
    assert (world.phase(), world.running()) == ("Running", {"a": 2})
    assert world.placement().gang.restarts == 0


def test_a_gang_that_can_do_without_it_runs_on():
    world = KindWorld(b.gang(minAvailable=1), a=2)
    suspend(world, child=FIRST)
    world.wait(7200)
    assert (world.phase(), world.running()) == ("Running", {"a": 1})
    world.finish(child=SECOND)
    assert world.phase() == "Suspended"


def test_a_job_that_the_members_kueue_never_admits_moves_on():
    world = KindWorld(a=2, b=2)
    world.members["a"].binds = False
    world.apply(b.with_metadata(k.batch_job(), labels={"kueue.x-k8s.io/queue-name": "default"}))
    suspend(world)
    assert world.phase() == "Starting"
    world.wait(601)
    assert world.running() == {"b": 2}


def test_a_sweep_goes_on_past_its_only_running_child():
    world = KindWorld(b.gang(children=3, minAvailable=1), a=1)
    suspend(world, "Aborted", FIRST)
    for child in (SECOND, "job-g-2"):
        assert world.phase() == "Running"
        world.finish(child=child)
    assert world.phase() == "Suspended"
    resume(world, FIRST)
    world.finish(child=FIRST)
    assert (world.phase(), len(world.runs())) == ("Completed", 3)


def test_children_that_take_the_place_of_suspended_ones_start_together():
    world = KindWorld(b.gang(children=4, minAvailable=2), a=2)
    world.configure("a", unschedulable=True)
    for child in (FIRST, SECOND):
        suspend(world, "Aborted", child)
    world.join("b", 1)
    assert world.running() == {}
    world.join("c", 1)
    assert world.running() == {"b": 1, "c": 1}
