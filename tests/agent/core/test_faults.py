"""Tests which pods count as faulty, on the core alone."""

from datetime import UTC, datetime

import pytest

from hyperfed_agent.core.resources import NODE
from tests.agent.core.test_reports import node
from tests.agent.objects import CREATE, Work

work = Work()


@pytest.fixture
def running(bench):
    bench.orders(work.order(CREATE))
    bench.phase(work, "Running")
    return bench


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def ended(code, lasted=5):
    return {"terminated": {"exitCode": code, "startedAt": stamp(0), "finishedAt": stamp(lasted)}}


def waits(reason, **fields):
    return {"name": "main", "state": {"waiting": {"reason": reason}}} | fields


def runs(ready=True, since=0, **fields):
    state = {"running": {"startedAt": stamp(since)}}
    return {"name": "main", "state": state, "started": True, "ready": ready} | fields


def main(container):
    return {"containerStatuses": [container]}


def init(container):
    return {"initContainerStatuses": [container]} | main(waits("PodInitializing"))


def verdict(bench):
    return bench.hub.counts(work).get("faulty", 0), bench.hub.child(work).reason


PODS = {
    "pulling": (main(waits("ContainerCreating")), ""),
    "initialising": (init(runs(False)), ""),
    "initialised at the second try": (init({"state": ended(0), "lastState": ended(1)}), ""),
    "before its startup probe passes": (main(runs(False, started=False)), ""),
    "ready": (main(runs()), ""),
    "ready after one failure": (main(runs(restartCount=1, lastState=ended(1))), ""),
    "ready after a long run": (main(runs(restartCount=9, lastState=ended(1, 600))), ""),
    "not ready": (main(runs(False)), "NotReady"),
    "just crashed": (main({"state": ended(1)}), "Crashed"),
    "backing off": (main(waits("CrashLoopBackOff", lastState=ended(1))), "Crashed"),
    "a crashing init container": (init(runs(False, lastState=ended(1))), "Crashed"),
    "no image": (main(waits("ImagePullBackOff")), "ImagePullBackOff"),
    "no config": (init(waits("CreateContainerConfigError")), "CreateContainerConfigError"),
    "unknown": ({"phase": "Unknown"}, "PodUnknown"),
}


@pytest.mark.parametrize(("status", "reason"), PODS.values(), ids=PODS)
def test_which_pods_are_faulty(running, status, reason):
    running.pod(work, 0, status=status)
    assert verdict(running) == (int(bool(reason)), reason)
    running.pod(work, 0, status=status, deletionTimestamp=stamp(0))
    assert verdict(running) == (0, "")


@pytest.mark.parametrize(("lasted", "stable_after"), [(0, 2), (30, 60)])
@pytest.mark.parametrize("skew", [-900, 900])
def test_a_crash_loop_is_faulty_until_a_run_lasts(running, lasted, stable_after, skew):
    past = {"lastState": ended(1, lasted)}
    running.pod(work, 1, status=main(waits("CrashLoopBackOff", restartCount=1, **past)))
    told = len(running.hub.parts)
    for restarts in (2, 3, 4):
        waited = past | {"restartCount": restarts - 1}
        running.pod(work, 1, status=main(waits("CrashLoopBackOff", **waited)))
        running.advance(100)
        container = runs(since=running.now + skew, restartCount=restarts, **past)
        running.pod(work, 1, status=main(container))
        running.advance(stable_after - 0.5)
        # One report for each restart, so the pod never looked well in between.
        assert len(running.hub.parts) == told + restarts - 1
        assert (running.hub.child(work).restarts, verdict(running)) == (restarts, (1, "Crashed"))
    assert running.hub.child(work).message == "pod j-worker-1: container main exited with code 1"
    running.advance(0.5)
    assert verdict(running) == (0, "")


def test_a_restart_of_the_agent_does_not_restart_the_wait_for_a_stable_run(running):
    running.pod(work, 0, status=main(runs(since=running.now, restartCount=2, lastState=ended(1))))
    running.advance(6)
    running.restart()
    assert verdict(running) == (1, "Crashed")
    running.advance(4)
    assert verdict(running) == (0, "")
    running.restart()
    assert verdict(running) == (0, "")


def test_volcano_s_retries_count_as_restarts(running):
    running.pod(work, 0, status=main(runs(restartCount=1, lastState=ended(1))))
    job = running.objects[work.ref]
    running.put(job | {"status": job["status"] | {"retryCount": 2}})
    assert running.hub.child(work).restarts == 3


def test_pods_share_the_fate_of_their_node(running):
    running.put(node("n1"))
    running.pod(work, 0)
    running.pod(work, 1, status=main(runs(False)))
    running.pod(work, 2, node="n2")
    running.put(node("n1") | {"status": {}})
    assert verdict(running) == (2, "NodeNotReady")
    running.delete(NODE.at("", "n1"))
    assert running.hub.child(work).message == "pod j-worker-0: its node n1 isn't ready"
    running.put(node("n1"))
    assert verdict(running) == (1, "NotReady")


def test_the_same_pod_is_named_for_as_long_as_it_is_faulty(running):
    for index in (1, 0):
        running.pod(work, index, status=main(runs(False)))
    assert "j-worker-1" in running.hub.child(work).message
    running.pod(work, 1, status=main(runs()))
    assert "j-worker-0" in running.hub.child(work).message


def test_sizes_come_from_the_members_object(running):
    tasks = [{"name": "worker", "replicas": 5, "minAvailable": 3}, {"name": "ps", "replicas": 2}]
    running.put(running.objects[work.ref] | {"spec": {"minAvailable": 4, "tasks": tasks}})
    running.pod(work, 0)
    report = running.hub.child(work)
    assert report.min_available == 4
    sizes = [(task.name, task.replicas, task.min_available) for task in report.tasks]
    assert sizes == [("worker", 5, 3), ("ps", 2, 2)]
