"""Tests why a job waits, on the core alone."""

import pytest

from hyperfed_agent.core.pods.reasons import GRACE_SECONDS
from hyperfed_agent.core.resources import EVENT, POD_GROUP
from hyperfed_agent.core.workqueue import READS_A_SECOND, READS_AT_ONCE
from tests.agent.objects import CREATE, Work

work = Work()
BOILERPLATE = "0/0 tasks in gang unschedulable: pod group is not ready, 2 minAvailable"


@pytest.fixture
def pending(bench):
    bench.orders(work.order(CREATE))
    bench.phase(work, "Pending")
    bench.uid = bench.hub.child(work).member_uid
    bench.group = {"name": f"j-{bench.uid}", "namespace": "default"}
    group(bench)
    return bench


def group(bench, *conditions):
    kind = {"apiVersion": POD_GROUP.api_version, "kind": POD_GROUP.kind}
    bench.put(kind | {"metadata": bench.group, "status": {"conditions": list(conditions)}})


def event(bench, about, reason, message, minute=0):
    kind = {"apiVersion": EVENT.api_version, "kind": EVENT.kind}
    fields = {"involvedObject": about, "reason": reason, "message": message}
    stamp = {"lastTimestamp": f"2030-01-01T00:{minute:02}:00Z"}
    bench.put(kind | {"metadata": {"name": message, "namespace": "default"}} | fields | stamp)


def waiting(reason, message=""):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"containerStatuses": [{"name": "main", "state": state}]}


def why(bench):
    return bench.hub.child(work).reason, bench.hub.child(work).message


def test_a_healthy_start_shows_no_reason_and_costs_no_request(pending):
    event(pending, pending.group, "Unschedulable", "not yet")
    pending.pod(work, 0, "Pending", node="")
    pending.advance(GRACE_SECONDS - 0.1)
    for index in (0, 1):
        pending.pod(work, index, "Pending", status=waiting("ContainerCreating"))
    pending.advance(600)
    assert not any(child.reason for part in pending.hub.parts for child in part.children)
    assert not pending.sent("get", "list")


def test_boilerplate_is_no_reason(pending):
    event(pending, pending.group, "Unschedulable", BOILERPLATE)
    pending.advance(60)
    assert why(pending) == ("", "")


def test_alternating_events_give_one_reason_until_it_is_stale(pending):
    event(pending, pending.group, "Unschedulable", "over quota")
    pending.advance(GRACE_SECONDS)
    event(pending, pending.group, "Unschedulable", BOILERPLATE, minute=1)
    event(pending, pending.group, "Unschedulable", "overused", minute=2)
    pending.advance(60)
    assert why(pending) == ("Unschedulable", "over quota")
    event(pending, pending.group, "Unschedulable", "overused", minute=30)
    pending.advance(60)
    assert why(pending) == ("Unschedulable", "overused")


def test_the_most_telling_source_wins(pending):
    unfit = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "pod"}
    pending.pod(work, 0, "Pending", node="", status={"conditions": [unfit]})
    pending.advance(60)
    assert why(pending) == ("Unschedulable", "pod")
    group(pending, {"type": "Unschedulable", "status": "True", "reason": "Full", "message": "gang"})
    pending.advance(60)
    assert why(pending) == ("Full", "gang")
    event(pending, {"uid": pending.uid}, "FailedCreate", "x" * 2000)
    pending.advance(60)
    assert why(pending) == ("FailedCreate", "x" * 2000)
    for index in (0, 1):
        pending.pod(work, index)
    assert why(pending) == ("", "")


def test_a_failing_pull_does_not_flap(pending):
    for reason in ("ErrImagePull", "ImagePullBackOff"):
        pending.pod(work, 0, "Pending", status=waiting(reason, f"said with {reason}"))
        assert why(pending) == ("ErrImagePull", "pod j-worker-0: said with ErrImagePull")


def test_a_job_that_no_controller_takes_up_says_so(bench):
    bench.orders(work.order(CREATE))
    bench.advance(10)
    assert bench.hub.child(work).reason == "NoStatus"
    bench.phase(work, "Running")
    assert why(bench) == ("", "")


def test_many_waiting_jobs_are_polled_at_a_pace_and_a_new_one_first(bench):
    def polled():
        return [request.ref.name.partition("-")[0] for request in bench.sent("get")]

    bench.orders(*(Work(f"j{n}").order(CREATE) for n in range(100)))
    bench.advance(GRACE_SECONDS + 4.1)
    assert len(polled()) == READS_AT_ONCE + 4 * READS_A_SECOND
    bench.orders(Work("late").order(CREATE))
    bench.advance(GRACE_SECONDS + 0.5)
    assert "late" in polled()
    bench.advance(20)
    assert len(set(polled())) == 101


def test_polls_give_way_to_creates_but_go_on(bench):
    bench.orders(*(Work(f"j{n}").order(CREATE) for n in range(100)))
    for n in range(24):
        bench.advance(0.25)
        bench.orders(Work(f"more{n}").order(CREATE))
    assert len(bench.sent("get")) == 6 - GRACE_SECONDS + 1


def test_polls_give_way_to_a_burst_of_changes_but_go_on(bench):
    works = [Work(f"j{n}") for n in range(200)]
    bench.orders(*(each.order(CREATE) for each in works))
    for each in works[:96]:
        bench.advance(1 / 16)
        bench.phase(each, "Running")
    assert len(bench.sent("get")) == 6 - GRACE_SECONDS + 1
