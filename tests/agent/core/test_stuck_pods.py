"""Pods on a dead node are forced out once their attempt is to go, and no others are."""

import pytest

from hyperfed_agent.core.attempts.stuck_pods import PATIENCE_SECONDS
from hyperfed_agent.core.requests import Reply
from tests.agent.objects import CREATE, REMOVE, Work

DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}


def set_node(bench, name, ready):
    status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    metadata = {"name": name, "uid": name}
    bench.put({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})


def forced(bench):
    return [request.ref for request in bench.sent("delete") if request.grace_seconds == 0]


@pytest.fixture
def work(bench):
    work = Work()
    bench.orders(work.order(CREATE))
    for index in (0, 1):
        set_node(bench, f"n{index}", True)
    work.pods = [bench.pod(work, index, node=f"n{index}", **DELETED) for index in (0, 1)]
    return work


@pytest.mark.parametrize("dies_after", [0, 20])
def test_the_next_attempt_starts_once_the_pods_on_live_nodes_have_gone(bench, work, dies_after):
    bench.orders(work.order(REMOVE))
    bench.advance(dies_after)
    set_node(bench, "n0", False)
    assert forced(bench) == []
    bench.advance(PATIENCE_SECONDS)
    assert (forced(bench), bench.hub.presence(work)) == (work.pods[:1], "DELETED")
    bench.delete(work.pods[1])
    bench.advance(10)
    assert bench.hub.presence(work) == "GONE"
    bench.orders((again := Work(attempt=2)).order(CREATE))
    assert bench.hub.presence(again) == "PRESENT"


def test_nothing_is_forced_while_the_attempt_is_kept(bench, work):
    set_node(bench, "n0", False)
    bench.advance(600)
    assert forced(bench) == []


def test_a_pod_that_stays_is_named_and_tried_ever_more_seldom(bench, work):
    set_node(bench, "n0", False)
    bench.faults["delete", "Pod"] = Reply(403, message="forbidden")
    bench.orders(work.order(REMOVE))
    bench.advance(3600)
    assert "pod j-worker-0 on node n0" in bench.hub.child(work).message
    assert 2 < len(forced(bench)) < 25
