"""Tests fencing, on the core alone."""

import pytest

from hyperfed import marks
from hyperfed.v1.gateway_pb2 import Heartbeat
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.state.lease import UNKNOWN_SECONDS
from tests.agent.bench import UNREACHABLE
from tests.agent.objects import CHECK, CREATE, KEEP, REMOVE, Work

work = Work()


@pytest.fixture
def running(bench):
    bench.beat()
    bench.orders(work.order(CREATE, fence_seconds=60))
    bench.phase(work, "Running")
    return bench


def mark(bench):
    return bench.objects[work.ref]["metadata"]["annotations"].get(marks.FENCE)


def stops_after(bench, seconds):
    bench.advance(seconds - 0.5)
    before = bench.hub.presence(work), work.ref in bench.objects
    bench.advance(0.5)
    after = bench.hub.presence(work), work.ref in bench.objects
    return (before, after) == (("PRESENT", True), ("FENCED", False))


def test_the_lease_counts_from_the_sending_of_a_heartbeat_that_renews_it(running):
    older = running.core.heartbeat(running.now)
    running.advance(30)
    running.beat(delay=10)
    running.beat(renews=False)
    for sequence in (older.sequence, 999):
        running.core.echoed(Heartbeat(sequence=sequence, renews_lease=True))
    assert stops_after(running, 50)
    assert running.sent("delete")[0].uid == running.hub.child(work).member_uid


def test_a_fence_is_journalled_first_and_is_final(running):
    pod = running.pod(work, 0)
    running.stalled = {"get", "delete"}
    running.advance(60)
    assert running.journal[work.key].fenced
    assert work.ref in running.objects
    running.stalled = set()
    running.restart(lease_time=running.now)
    running.orders(work.order(CREATE, fence_seconds=60), full=True)
    assert work.ref not in running.objects
    running.orders(work.order(REMOVE))
    assert running.hub.presence(work) == "FENCED"
    assert "j-worker-0 on node n1" in running.hub.child(work).message
    running.delete(pod)
    assert (running.hub.presence(work), running.core.fenced) == ("GONE", [])
    assert len(running.sent("create")) == 1


def test_a_deletion_that_fails_is_soon_tried_again(running):
    running.faults["delete"] = UNREACHABLE
    running.advance(600)
    assert running.hub.child(work).reason == "RemovalFailed"
    running.faults.clear()
    running.advance(2)
    assert not running.objects


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("phase", ["Completing", "Completed", "Failed"])
def test_a_finished_attempt_is_never_fenced(running, phase, watched):
    running.watching = watched
    running.phase(work, phase)
    running.advance(600)
    assert (running.hub.presence(work), running.hub.child(work).phase) == ("PRESENT", phase)
    assert not running.sent("delete")


@pytest.mark.parametrize("had_one", [True, False])
def test_nothing_fenced_is_created_without_a_live_lease(bench, had_one):
    bench.beat(renews=had_one)
    bench.advance(60)
    bench.orders(work.order(CHECK, fence_seconds=60))
    assert bench.hub.presence(work) == "ACCEPTED"
    bench.orders(work.order(CREATE, fence_seconds=60))
    bench.beat(delay=60)
    assert (bench.hub.presence(work), bench.hub.child(work).reason) == ("DELAYED", "NoLease")
    assert not bench.objects
    bench.beat()
    assert (mark(bench), bench.hub.child(work).fence_seconds) == ("60", 60)


def test_a_create_whose_answer_was_lost_is_fenced_without_the_watch(bench):
    bench.beat()
    bench.lossy, bench.watching = {"create"}, False
    bench.orders(work.order(CREATE, fence_seconds=60))
    bench.core.disconnected()
    assert bench.objects
    bench.advance(60)
    assert not bench.objects


@pytest.mark.parametrize(("age", "left"), [(20, 40), (None, UNKNOWN_SECONDS)])
def test_an_agent_with_no_journal_and_no_hub_goes_by_the_mark(running, age, left):
    running.journal.clear()
    running.restart(lease_time=age and running.now - age)
    assert stops_after(running, left)


def test_an_agent_with_no_lease_time_spares_a_job_if_the_hub_answers(running):
    running.restart()
    running.advance(1)
    running.beat()
    assert stops_after(running, 60)


def test_a_successor_knows_what_was_fenced(running):
    running.advance(60)
    running.journal.clear()
    running.restart(running.now, running.core.fenced)
    running.orders(work.order(CREATE, fence_seconds=60), full=True)
    assert running.hub.presence(work) == "FENCED"
    assert not running.objects


def test_the_mark_follows_the_assignment(running):
    for seconds, text in ((7.5, "7.5"), (0, None), (90, "90")):
        running.orders(work.order(KEEP, fence_seconds=seconds))
        assert (mark(running), running.hub.child(work).fence_seconds) == (text, seconds)
    for notes in ({}, {marks.FENCE: "nan"}, {marks.FENCE: "soon"}):
        running.change(work.ref, annotations=notes)
        assert mark(running) == "90"
    running.orders(work.order(KEEP))
    running.advance(600)
    assert running.hub.presence(work) == "PRESENT"
    assert len(running.sent("patch")) == 7


def test_a_fence_is_echoed_only_once_a_successor_would_keep_it(running):
    running.faults["patch"] = Reply(403, message="no")
    running.orders(work.order(KEEP, fence_seconds=10))
    report = running.hub.child(work)
    assert (report.fence_seconds, report.reason) == (60, "PatchRefused")
    assert stops_after(running, 10)


def test_heartbeats_keep_pace_with_the_shortest_fence(running):
    assert running.core.heartbeat_seconds == 5
    running.orders(work.order(KEEP, fence_seconds=8))
    assert running.core.heartbeat_seconds == 2
    running.phase(work, "Completed")
    assert running.core.heartbeat_seconds == 5
