"""What a batch Job has finished never runs again."""

import pytest

from hyperfed import features, marks
from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress, carried_by
from tests.hub import builders as b
from tests.hub import kinds as k
from tests.hub.kinds import KindWorld, used_gpus

THREE = Progress(3, "0-1,3")


def shards(**spec):
    return k.batch_job(**{"parallelism": 4, "completions": 4, "completionMode": "Indexed"} | spec)


def advance(world, progress=THREE, **counts):
    [(member, id_)] = world.attempts()
    member.jobs[id_].progress = progress
    world.show("main", bound=1, succeeded=progress.succeeded, **counts)
    member.binds = True


def suspend_and_resume(world, job=None):
    for word in ("true", "false"):
        world.apply(b.annotated(job or shards(), suspend=word))


def recycle(world):
    advance(world, faulty=1)
    world.wait(601)


def preempt(world):
    world.configure("b", unschedulable=True)
    world.apply(b.priority_class("high", 9), b.job("urgent", priorityClassName="high"))
    world.finish("urgent")


def fail_over(world):
    world.apply(b.annotated(shards(), on_cluster_loss="Failover"))
    world.disconnect("a")
    world.settle()
    world.restart()
    world.settle()
    world.wait(301)


def delete_in_member(world):
    [(member, id_)] = world.attempts()
    member.delete(id_)
    world.settle()


@pytest.mark.parametrize(
    "upset",
    [
        suspend_and_resume,
        recycle,
        preempt,
        lambda world: world.configure("a", draining=True),
        fail_over,
        delete_in_member,
    ],
)
def test_the_next_attempt_does_only_the_rest(upset):
    world = KindWorld(shards(), a=1, b=1)
    advance(world, Progress(1, "0"))
    advance(world)
    upset(world)
    job = world.manifest()
    assert (world.runs(), carried_by(job)) == ([("job", 1), ("job", 2)], THREE)
    notes = job["metadata"]["annotations"]
    assert (job["spec"]["parallelism"], notes[marks.PARALLELISM]) == (0, "1")
    assert (used_gpus(world), world.status()["succeeded"], world.phase()) == (1, 3, "Running")


def test_what_ends_just_before_the_removal_counts():
    world = KindWorld(shards(), a=1)
    [(member, id_)] = world.attempts()
    world.put(b.annotated(shards(), suspend="true"))
    world.decide()
    member.jobs[id_].progress = THREE
    suspend_and_resume(world)
    assert carried_by(world.manifest()) == THREE


def test_the_rest_needs_only_its_own_room_and_quota():
    world = KindWorld(b.queue(gpus=4), shards(), b.job("rival", gpus=3), a=[b.node(4)])
    advance(world)
    suspend_and_resume(world)
    assert (world.running(), world.running("rival")) == ({"a": 1}, {"a": 1})


@pytest.mark.parametrize(
    ("job", "done", "carried"),
    [
        (k.batch_job(completions=9), Progress(5), Progress(5)),
        (shards(backoffLimitPerIndex=0), Progress(1, "0", "1-2"), Progress(1, "0", "1-2")),
        (k.batch_job(), Progress(1), NO_PROGRESS),
    ],
)
def test_completions_and_failed_indexes_carry_over_but_not_a_work_queues_success(
    job, done, carried
):
    world = KindWorld(job, a=1)
    advance(world, done)
    suspend_and_resume(world, job)
    assert carried_by(world.manifest()) == carried


def test_a_job_whose_template_is_replaced_starts_over():
    world = KindWorld(shards(), a=1)
    advance(world)
    world.apply(shards(gpus=2))
    assert (carried_by(world.manifest()), world.running()) == (NO_PROGRESS, {"a": 4})


def test_each_copy_of_a_job_keeps_its_own_progress():
    scheduling = {"replicaSchedulingType": "Duplicated"}
    copies = b.policy(selector=b.selecting(k.registry.BATCH_JOB), replicaScheduling=scheduling)
    world = KindWorld(copies, shards(), a=1, b=1)
    [job] = world.members["b"].jobs.values()
    job.progress = THREE
    suspend_and_resume(world)
    carried = {cluster: carried_by(job) for cluster, job in world.manifests().items()}
    assert carried == {"a": NO_PROGRESS, "b": THREE}


def test_it_does_not_move_to_an_agent_that_would_run_everything():
    world = KindWorld(shards(), a=1, b=1)
    world.serve("b", features=features.ALL - {features.PROGRESS})
    advance(world)
    world.configure("a", draining=True)
    assert "its agent is too old" in world.reasons()["b"][0]
    world.serve("b")
    assert world.running() == {"b": 1}
