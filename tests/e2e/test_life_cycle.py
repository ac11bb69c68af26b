"""A child runs once and ends once, whatever is deleted or down meanwhile."""

from itertools import permutations

import pytest

from hyperfed.errors import InvalidError, NotFoundError
from hyperfed_sandbox.standin.node.kubelet import STOP_SECONDS
from tests.e2e.builders import gang, group, hyperjob, vcjob
from tests.e2e.member import attempt, uid, uids
from tests.support import until


@pytest.mark.variant
def test_a_successor_waits_for_the_old_pods_and_their_gpus_count_as_used(fed):
    north = fed["north"]
    first = fed.start(
        hyperjob(
            "x",
            8,
            on="north",
            marks={STOP_SECONDS: "600"},
            pod={"terminationGracePeriodSeconds": 600},
        )
    )
    old = fed.pods_running()
    fed.hub.delete(first)
    second = fed.apply(hyperjob("x", 8, on="north"))
    until(lambda: not fed.pods_running())
    fed.settle()
    assert uids(north.pods("x-g-0")) == old
    assert fed.free("north") == 0
    assert fed.created("x-g-0") == ["north"]

    north.annotate_pods("x-g-0", {STOP_SECONDS: "0"})
    [child] = fed.finish(second).children
    assert (child.attempt, child.succeeded, child.failed) == (1, 8, 0)
    assert fed.created("x-g-0") == ["north", "north"]


@pytest.mark.variant
def test_a_late_failure_of_a_deleted_job_leaves_its_successor_alone(fed):
    first = fed.start(hyperjob("x", on="north"))
    fed.box.kill("agent/north")
    fed["north"].end("x-g-0", code=1)
    until(lambda: fed["north"].phase("x-g-0") == "Failed")
    fed.hub.delete(first)
    second = fed.apply(hyperjob("x", on="north"))
    fed.revive()
    status = fed.finish(second)
    assert [event for event in status.events if event.type == "Warning"] == []
    assert fed.created("x-g-0") == ["north", "north"]


@pytest.mark.parametrize("agent_down", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.variant
def test_a_child_with_no_time_to_live_runs_once(fed, agent_down):
    job = fed.start(hyperjob("brief", on="north", ttlSecondsAfterFinished=0))
    if agent_down:
        fed.box.kill("agent/north")
    fed["north"].end("brief-g-0")
    if agent_down:
        until(lambda: fed["north"].phase("brief-g-0") == "Completed")
    else:
        until(lambda: not fed.holders("Job", "brief-g-0"))
    fed.restart("agent/north", "hub")
    [child] = fed.reaches(job, "Completed").children
    until(lambda: not fed.holders("Job", "brief-g-0"))
    fed.settle()
    assert child.succeeded == 1
    assert fed.created() == ["north"]


def test_a_completed_child_that_someone_deletes_does_not_run_again(fed):
    job = fed.start(hyperjob("trio", children=3, on="north"))
    fed["north"].end("trio-g-1")
    fed.child(job, "trio-g-1", "Completed")
    fed["north"].kubectl("delete", "vcjob", "trio-g-1")
    fed.settle()
    fed.end(job)
    [rolled] = fed.reaches(job, "Completed").replicated_jobs_status
    assert rolled.succeeded == 3
    assert fed.created() == ["north"] * 3


@pytest.mark.parametrize(
    "cascade", ["background", pytest.param("foreground", marks=pytest.mark.long)]
)
@pytest.mark.variant
def test_a_running_child_that_someone_deletes_comes_back(fed, cascade):
    job = fed.start(hyperjob("pair", 2, children=2, on="north"))
    sibling = fed.pods_running("pair-g-1")
    fed["north"].kubectl("delete", "vcjob", "pair-g-0", f"--cascade={cascade}", "--wait=false")
    until(lambda: fed.status(job).children[0].attempt == 2)
    status = fed.finish(job)
    assert [attempt(copy) for _, copy in fed.jobs_ever("pair-g-0")] == [1, 2]
    assert fed.pods_ever("pair-g-1") == sibling
    [event] = [event for event in status.events if event.reason == "Deleted"]
    assert "pair-g-0" in event.message
    assert "attempt 2" in event.message


@pytest.mark.variant
def test_a_child_that_ends_and_goes_unwatched_has_an_unknown_outcome(fed):
    job = fed.start(hyperjob("unseen", on="north"))
    fed.box.kill("agent/north")
    fed["north"].end("unseen-g-0")
    until(lambda: fed["north"].phase("unseen-g-0") == "Completed")
    fed["north"].delete("Job", "unseen-g-0")
    fed.revive()
    [child] = fed.reaches(job, "Failed").children
    fed.settle()
    assert child.reason == "OutcomeUnknown"
    assert fed.created() == ["north"]


@pytest.mark.long
def test_no_condition_until_every_child_has_ended_in_whatever_order(fed):
    orders = {f"order{n}": order for n, order in enumerate(permutations(range(3)))}
    jobs = fed.hub.apply(*(hyperjob(name, children=3, each=1, on="north") for name in orders))
    for job in jobs:
        fed.running(job)
    for step in range(3):
        ending = [(job, orders[job.name][step]) for job in jobs]
        for job, index in ending:
            assert fed.status(job).conditions == []
            fed["north"].end(f"{job.name}-g-{index}", code=int(index == 1))
        for job, index in ending:
            fed.child(job, f"{job.name}-g-{index}", "Failed" if index == 1 else "Completed")
    for job in jobs:
        [condition] = fed.reaches(job, "Failed").conditions
        assert condition.type == "Failed"
        assert "g-1" in condition.message
    done = fed.cli("wait", "hj/order0", "--for=condition=Completed", "--timeout=60s", status=1)
    assert "ended Failed" in done.stderr


def test_a_name_too_long_for_its_pods_is_refused_with_the_length_allowed(fed):
    def named(length):
        return gang("n" * length, group("trainer", 128, each=1))

    allowed = 63 - len("-trainer-0-worker-127")
    assert str(allowed) in fed.cli("apply", given=[named(55)], status=1).stderr
    assert fed.hub.list("hyperjob") == []
    assert fed.hub.apply(named(allowed), dry_run=True)


def test_two_hyperjobs_cannot_give_their_children_one_name(fed):
    fed.start(gang("a-b", group("c")))
    with pytest.raises(InvalidError, match="belongs to hyperjob a-b"):
        fed.apply(gang("a", group("b-c")))
    assert [job.name for job in fed.hub.list("hyperjob")] == ["a-b"]


def test_a_child_that_admission_rejects_goes_to_another_cluster(fed):
    fed["north"].refuse("picky-g-0", "north takes no such job")
    job = fed.apply(hyperjob("picky", on=["north", "east"]))
    assert fed.running(job) == {"picky-g-0": "east"}
    assert any("north takes no such job" in event.message for event in fed.status(job).events)
    assert fed.created() == ["east"]


def authored(member):
    """Its jobs, without what changes with their status."""
    fields = ("generation", "labels", "annotations", "deletionTimestamp")
    return {
        uid(job): [job["spec"], *map(job["metadata"].get, fields)] for job in member.list("Job")
    }


@pytest.mark.variant
def test_a_members_own_job_of_the_same_name_is_never_touched(fed):
    north = fed["north"]
    for name in ("moves-g-0", "pinned-g-0"):
        north.create(vcjob(name))
        until(lambda name=name: north.phase(name) == "Running")
    theirs = authored(north)
    pods = fed.pods_running()
    moves, pinned = fed.hub.apply(
        hyperjob("moves", on=["north", "east"]), hyperjob("pinned", on="north")
    )
    assert fed.running(moves) == {"moves-g-0": "east"}
    fed.waiting(pinned, "default/pinned-g-0 that hyperfed didn't create")
    fed.hub.delete(moves)
    fed.hub.delete(pinned)
    fed.settle()
    assert authored(north) == theirs
    until(lambda: fed.pods_running() == pods)


@pytest.mark.long
def test_a_job_deleted_while_its_cluster_is_offline_goes_when_it_returns(fed):
    job = fed.start(hyperjob("doomed", 2, children=2, on="north"))
    fed.box.kill("agent/north")
    fed.hub.delete(job)
    fed.box.kill("hub")
    fed.box.start("hub")
    with pytest.raises(NotFoundError):
        fed.hub.get(job)
    assert len(fed.pods_running()) == 4
    fed.revive()
    until(lambda: fed["north"].list("Job") == fed["north"].list("Pod") == [])
    until(lambda: fed.free("north") == 64)
