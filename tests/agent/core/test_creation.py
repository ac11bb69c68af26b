"""Tests how the agent's core checks and creates jobs."""

import pytest

from hyperfed import marks
from hyperfed.v1.gateway_pb2 import Orders
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.workqueue import WRITERS
from tests.agent.bench import NOT_SERVED, UNREACHABLE
from tests.agent.objects import CHECK, CREATE, KEEP, REMOVE, Work

DENIED = Reply(403, reason="Forbidden", message="the queue is closed")
work = Work()


def test_a_create_takes_one_request_and_is_not_repeated(bench):
    bench.orders(work.order(CREATE))
    assert [request.verb for request in bench.requests] == ["create"]
    assert bench.hub.child(work).member_uid == bench.objects[work.ref]["metadata"]["uid"]
    bench.delete(work.ref)
    bench.restart()
    bench.orders(work.order(CREATE), full=True)
    assert bench.hub.presence(work) == "DELETED"
    assert len(bench.sent("create")) == 1


def test_without_a_journal_the_marks_prevent_a_second_create(bench):
    bench.put(work.manifest)
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "PRESENT"
    assert not bench.requests


@pytest.mark.parametrize("status", [400, 403, 404, 413, 422])
def test_a_refusal_is_final_even_after_a_restart(bench, status):
    bench.faults["create"] = Reply(status, {"name": "x"}, "No", "not here")
    bench.orders(work.order(CREATE))
    bench.faults.clear()
    bench.restart()
    bench.orders(work.order(CREATE), full=True)
    bench.advance(600)
    assert (bench.hub.presence(work), bench.hub.child(work).message) == ("REJECTED", "not here")
    assert not bench.objects


@pytest.mark.parametrize("status", [401, 409, 429, 500, 503])
def test_an_unclear_failure_is_retried_with_backoff(bench, status):
    bench.faults["create"] = Reply(status, message="try later")
    bench.orders(work.order(CREATE))
    bench.advance(8)
    assert (bench.hub.presence(work), bench.hub.child(work).message) == ("DELAYED", "try later")
    assert len(bench.sent("create")) == 5
    bench.faults.clear()
    bench.advance(8)
    assert bench.hub.presence(work) == "PRESENT"


@pytest.mark.parametrize("status", [0, 502, 504])
def test_an_unanswered_create_is_repeated_only_when_it_can_no_longer_take_effect(bench, status):
    bench.faults["create"] = Reply(status, message="try later")
    bench.orders(work.order(CREATE))
    bench.faults.clear()
    bench.advance(29)
    assert (bench.hub.presence(work), bench.hub.child(work).message) == ("DELAYED", "try later")
    assert len(bench.sent("create")) == 1
    bench.advance(3)
    assert bench.hub.presence(work) == "PRESENT"


def test_a_create_whose_answer_was_lost_is_found_before_it_is_repeated(bench):
    bench.watching, bench.lossy = False, {"create"}
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "DELAYED"
    bench.faults["create"] = DENIED
    bench.advance(60)
    assert bench.hub.presence(work) == "PRESENT"
    assert len(bench.sent("create")) == 1


def test_a_kind_that_is_not_served_is_named(bench):
    bench.faults["create"] = NOT_SERVED
    bench.orders(work.order(CREATE))
    assert "doesn't serve batch.volcano.sh/v1alpha1 Job" in bench.hub.child(work).message


@pytest.mark.parametrize("manifest", [b"{", b"[]", b"{}", Work(attempt=2).order(CREATE).manifest])
def test_a_manifest_without_the_attempts_marks_is_refused(bench, manifest):
    bench.orders(work.order(CREATE, manifest=manifest))
    assert bench.hub.child(work).reason == "BadManifest"
    assert not bench.requests


def test_an_unknown_kind_is_refused_and_its_tombstone_confirmed(bench):
    other = Work()
    other.ref = other.ref._replace(api_version="v1", kind="Sculpture")
    bench.orders(other.order(CREATE))
    assert bench.hub.child(other).reason == "UnknownKind"
    bench.orders(other.order(REMOVE))
    assert bench.hub.presence(other) == "GONE"


def remarked(notes):
    metadata = work.manifest["metadata"]
    return work.manifest | {"metadata": metadata | {"annotations": metadata["annotations"] | notes}}


HOLDERS = {
    "a job without marks": work.foreign(),
    "a copy from another cluster": remarked({marks.CLUSTER: "west"}),
    "a copy of another job": remarked({marks.OBJECT: "default/other"}),
    "a job with a garbled attempt": remarked({marks.ATTEMPT: "9" * 20}),
    "an attempt of ours that the hub doesn't know": Work(attempt=7).manifest,
}


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_the_holder_of_a_name_is_left_alone(bench, holder, cached):
    bench.watching = cached
    stored = bench.put(holder)
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "NAME_TAKEN"
    bench.orders(work.order(REMOVE))
    assert bench.hub.presence(work) == "GONE"
    assert bench.objects == {work.ref: stored}


def test_the_next_attempt_waits_for_the_last_and_for_its_pods(bench):
    second = Work(attempt=2)
    bench.orders(work.order(CREATE))
    pod = bench.pod(work, 0)
    bench.orders(second.order(CREATE))
    assert bench.hub.child(second).reason == "NameInUse"
    bench.orders(work.order(REMOVE))
    assert bench.hub.presence(second) == "DELAYED"
    assert "j-worker-0" in bench.hub.child(second).message
    bench.delete(pod)
    assert (bench.hub.presence(work), bench.hub.presence(second)) == ("GONE", "PRESENT")


def test_a_check_creates_nothing_until_it_becomes_a_create(bench):
    bench.orders(work.order(CHECK))
    bench.advance(600)
    assert bench.hub.presence(work) == "ACCEPTED"
    assert [request.verb for request in bench.requests] == ["dry-run"]
    assert not bench.journal
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "PRESENT"


def test_a_refused_check_is_repeated_ever_more_slowly_across_attempts(bench):
    bench.faults["dry-run"] = DENIED
    bench.orders(work.order(CHECK))
    bench.advance(15)
    assert len(bench.requests) == 5
    bench.orders(Work(attempt=2).order(CHECK), withdrawn=[work.key.to_proto()])
    bench.advance(31)
    assert len(bench.requests) == 6
    bench.advance(601)
    assert len(bench.requests) == 17


def test_a_probe_after_a_refusal_never_lets_that_attempt_be_created(bench):
    bench.faults["create"] = DENIED
    bench.orders(work.order(CREATE))
    bench.faults.clear()
    bench.orders(work.order(CHECK))
    assert bench.hub.presence(work) == "REJECTED"
    bench.advance(1)
    assert bench.hub.presence(work) == "ACCEPTED"
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "REJECTED"
    assert not bench.objects


def test_a_probe_is_repeated_at_once_when_its_cause_may_have_gone(bench):
    bench.put(work.foreign())
    bench.orders(work.order(CHECK))
    bench.advance(100)
    bench.faults["dry-run"] = DENIED
    bench.delete(work.ref)
    assert bench.hub.presence(work) == "REJECTED"
    bench.faults.clear()
    bench.orders(Work(queue="other").order(CHECK))
    assert bench.hub.presence(work) == "ACCEPTED"


def test_keep_never_creates(bench):
    bench.orders(work.order(KEEP))
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "VANISHED"
    assert not bench.sent("create")


def test_nothing_is_created_on_orders_from_a_stream_that_ended(bench):
    bench.faults["create"] = UNREACHABLE
    bench.orders(work.order(CREATE))
    bench.core.disconnected()
    bench.faults.clear()
    bench.advance(600)
    assert not bench.objects
    bench.orders(work.order(CREATE), full=True)
    assert work.ref in bench.objects


def test_orders_apply_only_whole(bench):
    bench.orders(work.order(CREATE), more=True)
    assert not bench.requests
    bench.core.disconnected()
    bench.core.ordered(Orders(full=True, more=True, assignments=[Work("a").order(CREATE)]))
    bench.orders(Work("b").order(CREATE), full=True)
    assert {ref.name for ref in bench.objects} == {"a", "b"}


def test_writes_are_concurrent_and_bounded(bench):
    bench.stalled = {"create"}
    bench.orders(*(Work(f"j{n}").order(CREATE) for n in range(100)))
    assert len(bench.in_flight) == WRITERS
    bench.stalled = set()
    bench.settle()
    assert len(bench.objects) == len(bench.requests) == 100
