"""Replays faults that the simulation has found, each cut down to its few steps."""

import pytest

from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.model.reports import AttemptId, ChildReport, Presence, Report, TaskReport
from tests.agent.bench import UNREACHABLE, Bench
from tests.agent.objects import CREATE, REMOVE, Work
from tests.hub import builders as b
from tests.hub.lifecycle.test_cluster_loss import backup, restore
from tests.hub.world import World


def tell(world, cluster, child, attempt, presence, **fields):
    id_ = AttemptId(world.uids["job"], child, attempt)
    world.state.report(cluster, Report(children={id_: ChildReport(id_, presence, **fields)}))


@pytest.mark.parametrize("job", [b.job(), b.auto(1)], ids=["plain", "auto"])
def test_a_success_in_an_evicted_cluster_wins_while_the_job_waits(job):
    world = World(job, a=1)
    world.disconnect("a")
    world.finish()
    world.configure("a", evicted=True)
    world.restart()
    world.members["a"].removes = False
    world.reconnect("a")
    world.members["a"].removes = True
    world.configure("a")
    assert (world.phase(), len(world.runs())) == ("Completed", 1)
    assert world.placement().shelved == ()


def test_a_success_wins_over_a_next_attempt_that_is_only_checked():
    world = World(b.gang(), a=2)
    world.disconnect("a")
    world.finish()
    world.join("b", 2)
    world.members["b"].speaks = False
    world.configure("a", evicted=True)
    assert {child.stage for child in world.placement().children.values()} == {"Checking"}
    world.members["a"].removes = False
    world.reconnect("a")
    assert (world.phase(), len(world.runs())) == ("Completed", 2)


def test_a_tombstone_goes_if_its_attempt_was_reported_gone_before():
    world = World(b.job(ttlSecondsAfterFinished=60), a=1)
    world.finish()
    world.members["a"].speaks = False
    tell(world, "a", "job", 1, Presence.GONE, phase="Completed")
    world.settle()
    world.wait(60)
    world.settle()
    assert world.placement().children["job"].expired
    assert world.placement().tombstones == ()


@pytest.mark.parametrize("presence", [Presence.FENCED, Presence.DELETED, Presence.VANISHED])
def test_a_restored_gang_does_not_wait_for_the_dry_run_of_a_used_attempt(presence):
    world = World(b.gang(), a=0)
    restore(world, *backup(world))
    world.join("b", 2)
    world.members["b"].speaks = False
    world.apply(b.annotated(b.gang(), suspend="false"))
    tell(world, "b", "job-g-0", 1, presence)
    world.settle()
    child = world.placement().children["job-g-0"]
    assert (child.stage, child.attempt) == ("Waiting", 2)


def test_a_restored_hub_removes_an_older_attempt_that_turns_up_after_the_newer():
    world = World(b.annotated(b.job(), on_cluster_loss="Failover"))
    world.join("a", 1)
    world.join("b", 1)
    world.disconnect("a")
    world.settle()
    world.wait(300)
    restore(world, world.objects, records={})
    assert world.running() == {"a": 1, "b": 1}
    world.reconnect("a")
    assert world.running() == {"b": 1}


def test_contact_between_two_cycles_restarts_the_loss_timeout():
    world = World(b.annotated(b.job(), on_cluster_loss="Failover"), a=1, b=2)
    world.disconnect("a")
    world.settle()
    world.wait(299)
    world.members["a"].online = True
    world.exchange("a")
    world.disconnect("a")
    world.wait(1)
    assert world.running() == {"a": 1}


def test_a_restored_hub_adopts_a_success_whose_job_has_been_removed():
    world = World(b.job(), a=0)
    restore(world, *backup(world))
    tell(world, "a", "job", 1, Presence.GONE, phase="Completed")
    world.settle()
    assert world.phase() == "Completed"


def test_an_agent_goes_on_reporting_a_success_after_its_tombstone():
    bench, work = Bench(), Work()
    bench.orders(work.order(CREATE), full=True)
    bench.phase(work, "Completed")
    bench.orders(work.order(REMOVE))
    bench.restart()
    bench.orders(full=True)
    assert (bench.hub.presence(work), bench.hub.child(work).phase) == ("GONE", "Completed")


def test_a_tombstone_deletes_no_job_whose_state_could_not_be_read():
    bench, work = Bench(), Work()
    bench.orders(work.order(CREATE), full=True)
    bench.watching = False
    bench.phase(work, "Completed")
    bench.faults["get"] = UNREACHABLE
    bench.orders(work.order(REMOVE))
    assert bench.sent("delete") == []
    bench.faults.clear()
    bench.advance(10)
    assert (bench.hub.presence(work), bench.hub.child(work).phase) == ("GONE", "Completed")


def test_a_taken_name_refuses_no_attempt_whose_create_may_still_take_effect():
    bench, work = Bench(), Work()
    bench.faults["create"] = UNREACHABLE
    bench.orders(work.order(CREATE), full=True)
    kind = {"apiVersion": work.ref.api_version, "kind": work.ref.kind}
    bench.put(kind | {"metadata": {"namespace": work.ref.namespace, "name": work.ref.name}})
    bench.advance(20)
    assert bench.hub.presence(work) == "DELAYED"
    bench.advance(60)
    assert bench.hub.presence(work) == "NAME_TAKEN"


def test_a_layout_that_a_late_success_brings_back_uses_no_attempt_number_again():
    world = World(b.auto(2), a=1, b=1)
    world.disconnect("a")
    world.disconnect("b")
    world.members["a"].finish(next(iter(world.members["a"].jobs)))
    for name in "ab":
        world.configure(name, evicted=True)
    # The new layout is issued, and withdrawn before either member has reported it.
    for name in "cd":
        world.join(name, 1, unschedulable=True)
    for name in "cd":
        member = world.members[name]

        def create_silently(id_, child, member=member, create=member._create):
            create(id_, child)
            member.speaks = False

        member._create = create_silently
    for name in "cd":
        world.configure(name)
    for name in "cd":
        world.configure(name, draining=True)
        world.members[name].speaks = True
    world.settle()
    world.members["a"].removes = False
    world.reconnect("a")
    world.join("e", 2)
    assert [[id_.attempt for id_ in world.members[name].created] for name in "cde"] == [
        [2],
        [2],
        [3],
    ]


def test_failovers_from_two_clusters_at_once_share_the_quota():
    def gang(pods):
        return b.annotated(
            b.gang(pods=pods, template={"minAvailable": 1}), on_cluster_loss="Failover"
        )

    world = World(b.queue(gpus=24), gang(1), a=1, b=1)
    for name in "cde":
        world.join(name, 2)
    world.disconnect("a")
    world.disconnect("b")
    world.apply(gang(2))
    world.wait(301)
    assert world.state.quota.used["default"][b.GPU] == 24_000


def test_a_failover_grants_no_growth_beyond_the_quota():
    def job(pods):
        return b.annotated(b.job(pods=pods, minAvailable=1), on_cluster_loss="Failover")

    world = World(b.queue(gpus=8), job(1), a=1)
    world.join("b", 2)
    world.disconnect("a")
    world.apply(job(2))
    world.wait(301)
    assert world.running() == {"a": 1}
    assert "queue default lacks the quota for a move" in world.why()["message"]
    [planned] = preview(world.scheduler, [world.checked(job(2))], world.now)
    assert [child.cluster for child, _ in planned.children] == ["a"]
    world.apply(b.queue(gpus=16))
    world.wait(10)
    assert world.running() == {"a": 1, "b": 2}


def test_a_split_of_which_a_restore_finds_only_an_ended_part_is_not_completed():
    world = World(a=2, b=1)
    world.apply(b.auto(3))
    objects, _ = backup(world)
    world.finish(child="job-g-1")
    member = world.members["a"]
    member.jobs.clear()
    restore(world, objects, {})
    world.apply(b.annotated(b.auto(3), suspend="false"))
    assert (world.phase(), world.placement().outcome.reason) == ("Failed", "OutcomeUnknown")


@pytest.mark.parametrize("room", [False, True])
@pytest.mark.parametrize("job", [b.gang(children=2), b.auto(2)], ids=["fixed", "auto"])
def test_a_gang_that_a_restore_finds_in_part_is_completed_or_gives_up_its_gpus(job, room):
    world = World(a=1, b=1)
    world.apply(job)
    objects, _ = backup(world)
    world.members["a"].jobs.clear()
    [found] = world.members["b"].jobs.values()
    found.tasks["worker"] = TaskReport("worker", running=1, bound=1, replicas=1, min_available=1)
    if not room:
        world.occupy("a", 8)
    restore(world, objects, {})
    world.wait(3600)
    world.apply(b.annotated(job, suspend="false"))
    world.wait(590)
    assert world.running() == ({"a": 1, "b": 1} if room else {"b": 1})
    world.wait(20)
    assert world.running() == ({"a": 1, "b": 1} if room else {})
    world.occupy("a", 0)
    assert world.running() == {"a": 1, "b": 1}
