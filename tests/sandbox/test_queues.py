"""Tests queues in the stand-in: their state, their admission, and their shares of the cluster."""

from collections import Counter

import pytest

from hyperfed_sandbox.standin.objects import condition
from hyperfed_sandbox.standin.volcano import queue_admission
from hyperfed_sandbox.standin.volcano.queues import parent_of, state_of
from tests.sandbox.builders import GPU, pod_spec, task, vcjob
from tests.sandbox.cluster import Cluster


def queue(name, guarantee=0, deserved=0, capability=0, **spec):
    spec |= {"guarantee": {"resource": {GPU: guarantee}}} if guarantee else {}
    spec |= {"deserved": {GPU: deserved}} if deserved else {}
    spec |= {"capability": {GPU: capability}} if capability else {}
    return {"metadata": {"name": name}, "spec": spec}


def with_queues(*queues):
    """A cluster of 16 GPUs."""
    cluster = Cluster()
    for obj in queues:
        cluster.add("Queue", obj)
    return cluster.run(2)


def states(cluster, *names):
    return [state_of(cluster.objects["Queue"][name]) for name in names]


def elastic(name):
    return vcjob(task(replicas=16, minAvailable=1), name=name, queue=name)


def test_a_new_queue_takes_a_moment_to_open():
    cluster = Cluster()
    cluster.add("Queue", queue("new"))
    assert states(cluster.run(1), "new") == [""]
    assert states(cluster.run(1), "new") == ["Open"]
    assert parent_of(cluster.objects["Queue"]["new"]) == "root"


def test_children_close_with_their_parent_and_open_with_it_unless_closed_themselves():
    cluster = with_queues(queue("top"), *(queue(name, parent="top") for name in "ab"))
    cluster.submit(vcjob(queue="a")).command("CloseQueue", "b").command("CloseQueue", "top")
    assert states(cluster, "top", "a", "b") == ["Closed", "Closing", "Closed"]
    assert states(cluster.command("OpenQueue", "a"), "a") == ["Closing"]
    assert states(cluster.command("OpenQueue", "top"), "top", "a", "b") == [
        "Open",
        "Open",
        "Closed",
    ]


def test_a_closing_queue_gets_no_more_pods_bound():
    cluster = with_queues(queue("a")).submit(vcjob(queue="a")).command("CloseQueue", "a")
    assert list(cluster.evict("j-worker-0").run(30).bound()) == ["j-worker-1"]
    assert len(cluster.command("OpenQueue", "a").bound()) == 2


@pytest.mark.parametrize(("gpus", "bound"), [(6, 6), (7, 0)])
def test_an_idle_queues_guarantee_is_withheld_from_the_others(gpus, bound):
    cluster = with_queues(queue("idle", guarantee=10)).submit(vcjob(task(replicas=gpus)))
    assert len(cluster.bound()) == bound


def test_a_gang_that_asks_for_withheld_gpus_does_not_enter_its_queue():
    spec = pod_spec(8)
    spec["containers"][0]["resources"]["requests"] = {GPU: "8"}
    cluster = with_queues(queue("idle", guarantee=10)).submit(vcjob(task(replicas=1, spec=spec)))
    assert cluster.group["status"] == {"phase": "Pending"}
    said = ("Unschedulable", f"queue resource quota insufficient: insufficient {GPU}")
    assert said in cluster.notices


def test_the_capability_also_holds_for_gpus_that_min_resources_leaves_out():
    cluster = with_queues(queue("a", capability=1)).submit(vcjob(queue="a"))
    assert (len(cluster.pods), cluster.bound()) == (2, {})
    assert f"its share of {GPU}" in condition(cluster.group, "Unschedulable")["message"]


@pytest.mark.parametrize(
    ("a", "b", "shares"),
    [
        ({}, {}, (8, 8)),
        ({"weight": 3}, {}, (12, 4)),
        ({"weight": 3, "capability": 5}, {}, (5, 11)),
        ({"weight": 3}, {"guarantee": 10}, (6, 10)),
    ],
)
def test_queues_that_contend_share_by_weight_within_their_bounds(a, b, shares):
    cluster = with_queues(queue("a", **a), queue("b", **b))
    nodes = dict(cluster.objects["Node"])
    for obj in nodes.values():
        obj["spec"]["unschedulable"] = True
    cluster.submit(elastic("a")).submit(elastic("b"))
    for obj in nodes.values():
        obj["spec"]["unschedulable"] = False
    bound = Counter(pod[0] for pod in cluster.run().bound())
    assert (bound["a"], bound["b"]) == shares


TREE = {
    "top": queue("top", 4, 8, 16),
    "leaf": queue("leaf", 2, 4, 8, parent="top"),
    "busy": queue("busy") | {"status": {"running": 1}},
    **{f"d{level}": queue(f"d{level}", parent=f"d{level - 1}") for level in range(2, 6)},
    "d1": queue("d1"),
}


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (queue("q", 2, 4, 16, parent="top"), None),
        (queue("q", guarantee=1), "at least guarantee"),
        (queue("q", deserved=2, capability=1), "at most capability"),
        (queue("q", capability=-1), "negative"),
        (queue("q", parent="q"), "its own ancestor"),
        (queue("q", parent="none"), "none is not found"),
        (queue("q", parent="d5"), "5 levels"),
        (queue("q", parent="busy"), "running jobs"),
        (queue("q", 3, 3, parent="top"), "more guarantee"),
        (queue("q", capability=17, parent="top"), "more capability"),
        (queue("top", 1, 8, 16), "more guarantee"),
        (queue("top", 4, 4, 4), "more capability"),
        (queue("top", 4, 8, 16) | {"status": {"state": "Closing"}}, "is Closing"),
    ],
)
def test_a_queue_is_admitted_if_its_amounts_fit_its_place(new, fault):
    found = queue_admission.check(TREE.get(new["metadata"]["name"]), new, TREE)
    assert [fault in text for text in found] == ([True] if fault else [])


def test_only_a_leaf_other_than_the_default_may_be_deleted():
    names = ("leaf", "top", "default", "root")
    assert [name for name in names if not queue_admission.check_deletion(name, TREE)] == ["leaf"]
