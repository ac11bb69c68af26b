"""Tests which ends of pods the agent reports as a disruption."""

import pytest

from tests.agent.objects import CREATE, Work

work = Work()
TARGET = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}


def exited(reason):
    state = {"terminated": {"exitCode": 255, "reason": reason}}
    return {"containerStatuses": [{"name": "main", "state": state}]}


@pytest.fixture
def running(bench):
    bench.orders(work.order(CREATE))
    bench.phase(work, "Running")
    bench.pod(work, 0)
    return bench


@pytest.mark.parametrize(
    ("status", "disrupted"),
    [
        ({}, False),
        ({"reason": "DeadlineExceeded"}, False),
        ({"reason": "Evicted"}, True),
        ({"reason": "UnexpectedAdmissionError"}, True),
        (TARGET, True),
        (exited("Error"), False),
        (exited("ContainerStatusUnknown") | {"reason": "DeadlineExceeded"}, False),
        (exited("Unknown"), True),
        (exited("ContainerStatusUnknown"), True),
    ],
)
def test_a_failed_pod_is_one_only_if_the_cluster_ended_it(running, status, disrupted):
    running.pod(work, 0, "Failed", status=status)
    assert running.hub.child(work).disrupted == disrupted


def test_a_deletion_is_remembered_after_the_pod_is_replaced(running):
    running.pod(work, 0, deletionTimestamp="2030-01-01T00:00:00Z")
    running.pod(work, 0, deletionTimestamp=None)
    assert running.hub.counts(work)["running"] == 1
    assert running.hub.child(work).disrupted


@pytest.mark.parametrize(("status", "disrupted"), [({}, False), (TARGET, True)])
def test_an_operator_that_clears_up_after_a_failed_pod_causes_none(running, status, disrupted):
    running.pod(work, 1, "Failed")
    running.pod(work, 0, status=status, deletionTimestamp="2030-01-01T00:00:00Z")
    assert running.hub.child(work).disrupted == disrupted
