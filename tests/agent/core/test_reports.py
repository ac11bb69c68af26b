"""Tests capacity, fixtures and the shape of reports, on the core alone."""

import math

import pytest

from hyperfed.v1.gateway_pb2 import Heartbeat
from hyperfed.v1.member_pb2 import MemberInfo
from hyperfed_agent.core.cluster.readers import read_pod
from hyperfed_agent.core.core import REPORT_GONE_SECONDS, Core
from hyperfed_agent.core.resources import NODE, QUEUE
from tests.agent.objects import CLUSTER, CREATE, GPU, KEEP, REMOVE, Work, pod_spec


def node(name, **spec):
    status = {"allocatable": {GPU: "8"}, "conditions": [{"type": "Ready", "status": "True"}]}
    kind = {"apiVersion": "v1", "kind": "Node"}
    return kind | {"metadata": {"name": name}, "spec": spec, "status": status}


def queue(name, parent="", state=""):
    kind = {"apiVersion": QUEUE.api_version, "kind": "Queue", "metadata": {"name": name}}
    return kind | {"spec": {"parent": parent}, "status": {"state": state}}


def held(gpus):
    return {"containerStatuses": [{"name": "main", "resources": {"requests": {GPU: gpus}}}]}


CHARGES = {
    "an unbound pod": ({}, {"nodeName": ""}, {}, None),
    "a bound pod that is pending": ({}, {}, {"phase": "Pending"}, 2000),
    "a terminating pod": ({"deletionTimestamp": "now"}, {}, {"phase": "Running"}, 2000),
    "a pod that succeeded": ({}, {}, {"phase": "Succeeded"}, None),
    "a pod that failed": ({}, {}, {"phase": "Failed"}, None),
    "a pod that hasn't shrunk yet": ({}, {}, held("4"), 4000),
    "a pod that hasn't grown yet": ({}, {}, held("1"), 2000),
    "an amount that no node could give": ({}, pod_spec("1e200"), {}, None),
}


@pytest.mark.parametrize(("metadata", "spec", "status", "gpus"), CHARGES.values(), ids=CHARGES)
def test_what_a_pod_takes(metadata, spec, status, gpus):
    spec = pod_spec(2) | {"nodeName": "n1"} | spec
    pod = read_pod({"metadata": {"name": "p"} | metadata, "spec": spec, "status": status})
    assert dict(pod.charge).get(GPU) == gpus


def test_usage_and_bound_pods_travel_together(bench):
    work = Work()
    bench.put(node("n1"))
    bench.orders(work.order(CREATE))
    pod = bench.pod(work, 0)
    last = bench.hub.parts[-1]
    assert (last.usage[0].used[GPU], last.children[0].tasks[0].bound) == (1000, 1)
    assert last.children[0].usage == last.usage
    assert not last.nodes
    bench.delete(NODE.at("", "n1"))
    assert not bench.hub.usage
    bench.put(node("n1"))
    assert bench.hub.usage == {"n1": {GPU: 1000, "pods": 1000}}
    bench.delete(pod)
    assert bench.hub.usage == {"n1": {}}
    assert not bench.hub.child(work).usage


def test_a_newer_value_replaces_an_unsent_one(bench):
    for cordoned in (True, False, True):
        bench.put(node("n1", unschedulable=cordoned), settle=False)
    bench.settle()
    (sent,) = bench.hub.parts[-1].nodes
    assert (sent.ready, sent.unschedulable, dict(sent.allocatable)) == (True, True, {GPU: 8000})


def test_which_queues_take_work(bench):
    for obj in (queue("root"), queue("a", "root"), queue("b", "a"), queue("c", state="Closed")):
        bench.put(obj)
    obstacles = {ref.name: obstacle for ref, obstacle in bench.hub.fixtures.items()}
    assert obstacles == {
        "root": "is the root queue",
        "a": "has child queues",
        "b": "",
        "c": "is Closed",
    }
    bench.delete(QUEUE.at("", "b"))
    assert bench.hub.fixtures[QUEUE.at("", "a")] == ""
    assert QUEUE.at("", "b") not in bench.hub.fixtures


def test_trouble_is_told_before_the_full_report_and_cleared_with_it():
    core = Core(CLUSTER, {})
    assert core.take_report() == []
    core.member_changed(MemberInfo(trouble="down"), False)
    (early,) = core.take_report()
    assert (early.full, early.member.trouble) == (False, "down")
    core.member_changed(MemberInfo(), True)
    (full,) = core.take_report()
    assert (full.full, full.HasField("member"), full.member.trouble) == (True, True, "")
    assert core.take_report() == []


def test_only_a_bare_creation_can_wait_for_its_report(bench, monkeypatch):
    work = Work()
    monkeypatch.setattr(bench.core, "take_report", list)
    bench.orders(work.order(CREATE))
    assert bench.core.has_report
    assert bench.core.report_can_wait
    bench.phase(work, "Pending")
    assert not bench.core.report_can_wait


@pytest.mark.parametrize("newer_hub", [True, False])
def test_a_success_that_the_hub_has_dismissed_is_told_again_only_on_a_new_stream(bench, newer_hub):
    work = Work()
    bench.orders(work.order(CREATE), full=True, ends_on_restore=newer_hub)
    bench.phase(work, "Completed")
    bench.orders(work.order(REMOVE))
    assert bench.hub.presence(work) == "GONE"
    bench.orders(withdrawn=[work.key.to_proto()])
    bench.advance(REPORT_GONE_SECONDS)
    assert bool(bench.hub.children) != newer_hub
    bench.core.disconnected()
    bench.settle()
    [told] = bench.hub.parts[-1].children
    assert (bench.hub.parts[-1].full, told.phase) == (True, "Completed")
    bench.orders(full=True)
    assert bench.hub.presence(work) == "GONE"


@pytest.mark.parametrize(("asked", "pause"), [(0, 5), (1, 5), (20, 20), (1e9, 60), (math.nan, 5)])
def test_the_hub_may_slow_the_heartbeats(bench, asked, pause):
    bench.core.echoed(Heartbeat(pause_seconds=asked))
    assert (bench.core.heartbeat_seconds, bench.core.slack) == (pause, pause / 5)
    bench.core.echoed(Heartbeat())
    assert bench.core.heartbeat_seconds == 5


def test_a_new_fence_is_not_counted_from_a_heartbeat_of_the_slow_pace(bench):
    work = Work()
    bench.beat()
    bench.core.echoed(Heartbeat(pause_seconds=20))
    bench.orders(work.order(CREATE))
    bench.phase(work, "Running")
    bench.advance(16)
    bench.orders(work.order(KEEP, fence_seconds=15))
    assert (bench.hub.presence(work), bench.hub.child(work).fence_seconds) == ("PRESENT", 0)
    assert bench.core.heartbeat_seconds == 1
    bench.beat()
    assert (bench.hub.presence(work), bench.hub.child(work).fence_seconds) == ("PRESENT", 15)
    bench.advance(15)
    assert bench.hub.presence(work) == "FENCED"
