"""Tests agents' streams, against a real hub."""

import grpc
import pytest

from hyperfed.transport import PART_BYTES
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed.v1 import member_pb2
from tests.services.agents import GPU, ScriptedAgent, join, node
from tests.services.objects import config_map, job
from tests.support import until


def bulky(name, children, cluster, size):
    pod = {"containers": [{"name": "main", "image": "a", "args": ["x" * size]}]}
    return job(name, children, pod=pod, clusterNames=[cluster])


def test_long_orders_come_in_parts(client, member):
    west = member("west")
    client.apply(bulky("big", 80, "west", 64 << 10))
    until(lambda: len(west.running) == 80)
    assert sum(more for _, more, _ in west.parts) >= 4
    assert max(size for *_, size in west.parts) < PART_BYTES + (128 << 10)


def test_a_report_in_parts_counts_only_when_it_is_whole(hub, client):
    agent = ScriptedAgent(hub, "west", nodes=5000).connect(report=False)
    *first, last = agent.full_report()
    for part in first:
        agent.send(report=part)
    agent.sync()
    assert client.get("cluster/west").status.phase == "Joining"
    agent.send(report=last)
    agent.ready()
    assert client.get("cluster/west").status.resources[GPU].total == "40000"
    agent.close()


def test_a_resync_that_is_cut_off_changes_nothing(client, member):
    west = member("west")
    [llm] = client.apply(job())
    client.wait(llm, condition="Running", timeout=30)
    west.connect(report=False).send(report=pb.Report(full=True, more=True))
    west.sync()
    west.close()
    assert client.get(llm).status.children[0].phase == "Unknown"
    west.connect().ready()
    [child] = client.get(llm).status.children
    assert (child.phase, child.attempt, west.running) == ("Running", 1, ["llm-trainer-0"])


def test_a_newer_stream_ends_the_older(client, member):
    older = member("west")
    newer = member("west", credential=older.credential)
    assert until(lambda: older.error).code() is grpc.StatusCode.ABORTED
    client.apply(job())
    until(lambda: newer.running)
    assert older.running == []


def test_a_member_can_not_have_two_names(hub, member):
    west = member("west")
    twin = ScriptedAgent(hub, "east").connect(member_id="west")
    assert until(lambda: twin.error).code() is grpc.StatusCode.ALREADY_EXISTS
    twin.close()
    west.sync()


def test_a_stream_begins_with_hello(hub):
    error = hub.refusal("Connect", iter([pb.ConnectRequest(heartbeat={})]), join(hub, "west"))
    assert error.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_an_agent_that_stops_reading_delays_no_other(hub, client, member):
    deaf, east = member("west"), member("east")
    deaf.reading.clear()
    before = hub.memory
    client.apply(bulky("big", 200, "west", 900 << 10))
    until(lambda: client.get("hj/big").status.children[0].cluster)
    [llm] = client.apply(job(clusterNames=["east"]))
    until(lambda: east.running)
    east.finish()
    assert client.wait(llm, timeout=30).status.phase == "Completed"
    # The orders that it doesn't take come to 175 MiB.
    assert hub.memory - before < 80 << 20


def test_a_dependency_follows_its_edits_and_leaves_with_its_last_user(client, member):
    west = member("west")
    volume = {"name": "settings", "configMap": {"name": "settings"}}
    client.apply(config_map(), job(pod={"volumes": [volume]}))
    until(lambda: west.running)
    assert west.dependencies["settings"]["data"] == {"key": "1"}
    client.apply(config_map(value="2"))
    until(lambda: west.dependencies["settings"]["data"] == {"key": "2"})
    client.delete("hj/llm")
    until(lambda: not west.dependencies)


HUGE = 2**63 - 1
ODD_REPORTS = {
    "negative": pb.Report(nodes=[node("odd", -8)], usage=[{"name": "west-0", "used": {GPU: -1}}]),
    "huge": pb.Report(nodes=[member_pb2.Node(name="odd", ready=True, allocatable={GPU: HUGE})]),
    "overused": pb.Report(usage=[{"name": "west-0", "used": {GPU: HUGE, "": 1}}]),
    "unknown": pb.Report(usage=[{"name": "?", "used": {GPU: 1}}], removed_nodes=["??"]),
    "blank": pb.Report(nodes=[{}], children=[{}, {"presence": 1}], fixtures=[{}]),
    "newer": pb.Report(children=[{"id": {"child": "x"}, "presence": 99}]),
}


@pytest.mark.parametrize("kind", ODD_REPORTS)
def test_an_odd_report_harms_nobody_else(client, member, kind):
    west, east = member("west"), member("east")
    west.send(report=ODD_REPORTS[kind])
    west.sync()
    client.apply(job("anywhere", gpus=1), job(clusterNames=["east"]))
    until(lambda: "llm-trainer-0" in east.running)
    assert len(client.list("cluster")) == 2
