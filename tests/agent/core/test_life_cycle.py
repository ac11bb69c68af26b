"""Tests what becomes of an attempt once it exists, on the core alone."""

import random

import pytest

from hyperfed.v1.member_pb2 import MemberInfo
from hyperfed_agent.core.attempts.create import UNSURE_SECONDS
from hyperfed_agent.core.core import REMEMBER_GONE_SECONDS, REMEMBER_SECONDS
from hyperfed_agent.core.requests import Reply
from tests.agent.bench import NOT_SERVED, UNREACHABLE
from tests.agent.objects import CHECK, CREATE, KEEP, REMOVE, Work

work = Work()


@pytest.fixture
def running(bench):
    bench.orders(work.order(CREATE))
    bench.phase(work, "Running")
    bench.orders(work.order(KEEP))
    return bench


def fate(bench):
    return bench.hub.presence(work), bench.hub.child(work).phase


@pytest.mark.parametrize(
    ("phase", "watched", "presence"),
    [
        ("Running", True, "DELETED"),
        ("Running", False, "VANISHED"),
        ("Completing", False, "VANISHED"),
        ("Completed", False, "DELETED"),
        ("Failed", False, "DELETED"),
    ],
)
def test_an_absent_job(running, phase, watched, presence):
    running.phase(work, phase)
    running.watching = watched
    running.delete(work.ref)
    running.restart()
    assert fate(running) == (presence, phase)


@pytest.mark.parametrize("fault", [UNREACHABLE, NOT_SERVED, Reply(403), Reply(500)])
def test_only_a_live_read_shows_absence(running, fault):
    running.watching = False
    running.delete(work.ref)
    running.faults["get"] = fault
    running.relist()
    running.advance(100)
    assert fate(running) == ("PRESENT", "Running")
    running.faults.clear()
    running.advance(30)
    assert fate(running) == ("VANISHED", "Running")


def test_a_broken_watch_gets_to_tell_how_a_job_ended(bench):
    bench.watching = False
    bench.orders(work.order(CREATE))
    bench.core.member_changed(MemberInfo(trouble="no watch"), True)
    stored = bench.objects.pop(work.ref)
    bench.advance(100)
    assert bench.hub.presence(work) == "PRESENT"
    bench.watching = True
    bench.put(stored | {"status": {"state": {"phase": "Completed"}}})
    bench.delete(work.ref)
    assert fate(bench) == ("DELETED", "Completed")


@pytest.mark.parametrize("watched", [True, False])
def test_the_phase_freezes_when_deletion_begins(running, watched):
    running.watching = watched
    running.change(work.ref, deletionTimestamp="2030-01-01T00:01:00Z")
    running.phase(work, "Failed", at="2030-01-01T00:01:00Z")
    running.restart()
    running.watching = False
    running.delete(work.ref)
    running.restart()
    assert fate(running) == ("DELETED", "Running")


def test_an_end_before_an_unwatched_deletion_counts(running):
    running.watching = False
    running.phase(work, "Completed")
    running.change(work.ref, deletionTimestamp="2030-01-01T00:01:00Z")
    running.restart()
    assert fate(running) == ("PRESENT", "Completed")


def test_each_pod_counts_once(running):
    for index, phase in enumerate(["Pending", "Running", "Succeeded", "Failed", "Unknown"]):
        running.pod(work, index, phase)
    running.pod(work, 5, "Pending", node="")
    running.pod(work, 6, "Failed", deletionTimestamp="2030-01-01T00:00:00Z")
    assert running.hub.counts(work) == {
        "faulty": 1,
        "pending": 2,
        "running": 1,
        "succeeded": 1,
        "failed": 1,
        "unknown": 1,
        "terminating": 1,
        "bound": 3,
    }


def test_final_counts_never_fall(running):
    failed = running.pod(work, 0, "Failed")
    running.phase(work, "Completed", settle=False, Succeeded=2)
    running.phase(work, "Completed")
    running.delete(failed)
    running.delete(work.ref)
    running.restart()
    assert running.hub.counts(work) == {"succeeded": 2, "failed": 1}


def test_counts_fall_when_a_job_restarts(running):
    failed = running.pod(work, 0, "Failed")
    running.phase(work, "Aborted", Failed=1)
    running.phase(work, "Restarting")
    running.delete(failed)
    assert running.hub.counts(work) == {}


def test_a_job_stripped_of_its_marks_stays_ours(running):
    running.change(work.ref, labels={}, annotations={})
    running.restart()
    assert fate(running) == ("PRESENT", "Running")
    uid = running.hub.child(work).member_uid
    running.journal.clear()
    running.restart()
    running.orders(work.order(REMOVE, member_uid=uid), full=True)
    assert running.hub.presence(work) == "GONE"
    assert not running.objects


def test_a_copy_applied_in_its_place_is_not_ours(running):
    running.watching = False
    running.delete(work.ref)
    copy = running.put(work.manifest)
    running.orders(work.order(REMOVE))
    running.relist()
    assert running.hub.presence(work) == "GONE"
    assert running.objects == {work.ref: copy}


def test_an_empty_hub_is_told_of_everything_and_nothing_is_deleted(running):
    running.restart()
    running.orders(full=True)
    running.advance(2 * REMEMBER_SECONDS)
    assert fate(running) == ("PRESENT", "Running")
    running.delete(work.ref)
    running.advance(REMEMBER_SECONDS - 10)
    running.restart()
    running.orders(full=True)
    assert fate(running) == ("DELETED", "Running")
    running.advance(10)
    assert not running.hub.children
    assert not running.journal
    assert not running.sent("delete")


def test_gone_waits_for_the_pods_across_a_restart(running):
    pod = running.pod(work, 0)
    tombstone = work.order(REMOVE, member_uid=running.hub.child(work).member_uid)
    running.orders(tombstone)
    running.journal.clear()
    running.restart()
    running.orders(tombstone, full=True)
    assert running.hub.child(work).message == "waiting for pod j-worker-0 on node n1 to go"
    assert running.hub.counts(work) == {"running": 1, "bound": 1}
    running.delete(pod)
    assert running.hub.presence(work) == "GONE"


def test_gone_waits_for_pods_that_the_watch_has_not_shown(running):
    running.watching = False
    pod = running.pod(work, 0)
    running.orders(work.order(REMOVE))
    running.advance(60)
    assert "j-worker-0" in running.hub.child(work).message
    running.delete(pod)
    running.advance(30)
    assert running.hub.presence(work) == "GONE"


@pytest.mark.parametrize("watched", [True, False])
def test_a_success_that_races_a_tombstone_reaches_the_hub(running, watched):
    running.stalled, running.watching = {"get", "delete"}, watched
    running.orders(work.order(REMOVE))
    running.phase(work, "Completed")
    running.stalled = set()
    running.settle()
    running.advance(10)
    assert fate(running) == ("GONE", "Completed")


def test_pods_that_outlast_a_tombstone_keep_their_usage(running):
    running.pod(work, 0, "Succeeded", node="n0")
    running.pod(work, 1, deletionTimestamp="2030-01-01T00:00:00Z")
    running.orders(work.order(REMOVE))
    report = running.hub.child(work)
    assert report.message == "waiting for pod j-worker-1 on node n1 and 1 more to go"
    assert (report.phase, [usage.name for usage in report.usage]) == ("Running", ["n1"])


def test_gone_waits_for_the_pods_of_a_job_that_only_another_agent_knew(running):
    pod = running.pod(work, 0)
    running.delete(work.ref)
    running.journal.clear()
    running.restart()
    running.orders(work.order(REMOVE), full=True)
    running.advance(60)
    assert running.hub.presence(work) == "DELAYED"
    running.delete(pod)
    running.advance(3)
    assert running.hub.presence(work) == "GONE"


def test_a_removal_that_fails_says_why(running):
    running.faults["delete"] = Reply(403, message="not allowed")
    running.orders(work.order(REMOVE))
    assert running.hub.presence(work) == "PRESENT"
    assert running.hub.child(work).message == "can't remove Job default/j: not allowed"


def test_a_tombstone_waits_for_a_create_in_flight(bench):
    bench.stalled = {"create"}
    bench.orders(work.order(CREATE))
    bench.orders(work.order(REMOVE))
    bench.advance(100)
    assert bench.hub.presence(work) is None
    bench.stalled = set()
    bench.settle()
    assert bench.hub.presence(work) == "GONE"
    assert not bench.objects


def test_a_tombstone_waits_for_a_create_that_got_no_answer(bench):
    bench.faults["create"] = UNREACHABLE
    bench.orders(work.order(CREATE))
    bench.orders(work.order(REMOVE))
    bench.advance(UNSURE_SECONDS - 1)
    assert bench.hub.presence(work) != "GONE"
    bench.put(work.manifest)
    assert bench.hub.presence(work) == "GONE"
    assert not bench.objects


@pytest.mark.parametrize("faults", [{}, {"get": NOT_SERVED}])
def test_what_never_existed_is_gone_and_stays_so(bench, faults):
    bench.faults = faults
    bench.orders(work.order(REMOVE))
    assert bench.hub.presence(work) == "GONE"
    bench.orders(withdrawn=[work.key.to_proto()])
    assert not bench.hub.children
    bench.restart()
    bench.orders(work.order(CREATE), full=True)
    assert bench.hub.presence(work) == "GONE"
    bench.orders(full=True)
    bench.advance(REMEMBER_GONE_SECONDS)
    assert not bench.journal
    assert not bench.sent("create")


@pytest.mark.parametrize("watched", [True, False])
def test_a_revision_is_applied_once_and_only_to_our_uid(running, watched):
    running.watching = watched
    running.orders(work.edit(1))
    running.advance(100)
    running.relist()
    (request,) = running.sent("patch")
    uid = running.hub.child(work).member_uid
    assert request.operations[0] == {"op": "test", "path": "/metadata/uid", "value": uid}
    assert running.hub.child(work).revision == 1


def test_a_refused_revision_is_reported_and_retried(running):
    running.faults["patch"] = Reply(422, message="too many")
    running.orders(work.edit(1))
    running.advance(7)
    assert running.hub.child(work).message == "revision 1 wasn't applied: too many"
    assert len(running.sent("patch")) == 4
    running.faults.clear()
    running.advance(8)
    assert (running.hub.child(work).revision, running.hub.child(work).message) == (1, "")


def test_an_ended_job_takes_no_revision(running):
    running.phase(work, "Completed")
    running.orders(work.edit(1))
    assert not running.sent("patch")


def test_at_rest_nothing_is_asked_or_reported(running):
    running.pod(work, 0)
    before = len(running.requests), len(running.hub.parts)
    running.advance(86400)
    running.orders(work.order(KEEP), full=True)
    assert (len(running.requests), len(running.hub.parts)) == before


@pytest.mark.parametrize("seed", range(100))
def test_whatever_happens_an_attempt_is_created_at_most_once(bench, seed):
    """Deletions by others are watched here, since one that isn't can hide an unanswered create."""
    choose = random.Random(seed).choice
    works = [Work(name, attempt) for name in "ab" for attempt in (1, 2, 3)]
    created, put = [], bench.put

    def record(obj, settle=True):
        created.append(str(obj["metadata"]["annotations"]))
        return put(obj, settle)

    def delete_one():
        if bench.watching and bench.objects:
            bench.delete(choose(list(bench.objects)))

    bench.put = record
    verbs = ["get", "create", "dry-run", "delete", "list", "none", "none"]
    moves = [
        *[lambda: bench.orders(choose(works).order(choose([CHECK, CREATE, CREATE, REMOVE])))] * 4,
        lambda: bench.orders(choose(works).order(CREATE), full=True),
        lambda: bench.advance(choose([0.5, 5, 40])),
        lambda: setattr(bench, "faults", {choose(verbs): choose([UNREACHABLE, Reply(403)])}),
        lambda: setattr(bench, "lossy", {choose(verbs)}),
        lambda: setattr(bench, "stalled", {choose(verbs)}),
        lambda: setattr(bench, "watching", False),
        bench.relist,
        bench.restart,
        delete_one,
    ]
    for _ in range(80):
        choose(moves)()
        gone = {w.key for w in works if bench.hub.presence(w) == "GONE"}
        assert not gone & {bench.cache[ref].attempt for ref in bench.objects if bench.watching}
    bench.faults, bench.lossy, bench.stalled = {}, set(), set()
    bench.relist()
    bench.orders(*(w.order(REMOVE) for w in works), full=True)
    bench.advance(120)
    assert len(created) == len(set(created))
    assert {bench.hub.presence(w) for w in works} == {"GONE"}
    assert not bench.objects
