"""Tests several hubs on one etcd, while processes are killed and frozen."""

import signal

import grpc
import pytest

from hyperfed import Client, errors
from hyperfed.config import ClientConfig
from hyperfed.transport import bearer
from hyperfed.v1 import leader_pb2
from hyperfed.v1.leader_pb2_grpc import LeaderServiceStub
from hyperfed_services.store import format as fmt
from hyperfed_services.store.leadership import leader_key
from tests.services.agents import join
from tests.services.objects import config_map, job, names
from tests.services.roaming import hubs, quorum, roamer, within  # noqa: F401
from tests.support import until

# ruff: noqa: F811


def pair(hubs):
    """The leader of both roles, and a standby."""
    first = hubs.add().start()
    return first, hubs.add("--replica", first.address).start()


def phase(hub, kind, name):
    return hub.client.get(kind, name).status.phase


def test_replicas_serve_alike_and_placing_outlasts_the_leader(hubs, roamer):
    leader, standby = pair(hubs)
    assert ClientConfig.load(standby.folder / "config.yaml").hubs == (
        standby.address,
        leader.address,
    )
    west = roamer(standby, "west").move_to(leader).ready()
    east = roamer(leader, "east").move_to(standby).ready()
    # This one never comes back, so the next leader waits for reports as long as it ever does.
    roamer(leader, "north", gpus=0).connect().ready()
    for number in range(20):
        writer, reader = (leader, standby) if number % 2 else (standby, leader)
        writer.client.apply(config_map(value=str(number)))
        assert reader.client.get("configmap", "settings").to_dict()["data"] == {"key": str(number)}
    standby.client.apply(job("old", children=2, pods=2))
    until(lambda: phase(standby, "hyperjob", "old") == "Running")
    west.finish()
    east.finish()
    standby.client.apply(job("huge", pods=9), job("runs", clusterNames=["east"]))
    assert until(lambda: standby.client.get("hyperjob", "huge").status.waiting).reasons
    assert not standby.client.plan(job("huger", pods=10))[0].placed
    assert standby.client.strays() == []
    until(lambda: east.running == ["runs-trainer-0"])
    assert east.renews()

    with Client(hubs.config(leader, standby)) as client, within(10, "placing after SIGKILL"):
        leader.kill()
        assert not east.renews()
        unnamed = config_map()
        unnamed["metadata"] = {"generateName": "once-"}
        client.apply(unnamed)
        client.apply(job("new", clusterNames=["west"]))
        west.move_to(standby)
        assert client.get("cluster", "east").status.jobs == 1
        assert client.get("hyperjob", "huge").status.phase == "Pending"
        until(lambda: west.running == ["new-trainer-0"])
    assert east.renews(), "its stream outlasts the leader"
    until(lambda: phase(standby, "hyperjob", "new") == "Running")
    created = west.created + east.created
    assert len(created) == len(set(created)) == 4


@pytest.mark.long
def test_a_frozen_leader_is_replaced_and_wakes_as_a_standby(hubs, roamer):
    leader, standby = pair(hubs)
    west = roamer(leader, "west", nodes=1).connect().ready()
    east = roamer(standby, "east", nodes=1).connect().ready()
    with Client(hubs.config(leader, standby)) as client:
        client.list("cluster")
        leader.freeze()
        with within(10, "a client leaves a frozen hub"):
            client.apply(job("one"))
        until(lambda: east.running == ["one-trainer-0"])
    leader.thaw()
    until(lambda: leader.log.count("standing by") == 2)
    assert hubs.leader() is standby
    until(lambda: phase(leader, "cluster", "west") == "Ready")
    assert west.renews()
    assert west.created == []

    standby.kill(signal.SIGTERM)
    with within(10, "placing after SIGTERM"):
        east.move_to(leader)
        leader.client.apply(job("two"))
        until(lambda: west.running == ["two-trainer-0"])
    assert east.created == ["one-trainer-0"]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.variant
def test_losing_the_etcd_leader_costs_a_few_seconds(hubs, roamer, fault):
    victim = hubs.etcd.leader()
    order = sorted(hubs.etcd.members, key=lambda member: member is not victim)
    hub = hubs.add(etcd_members=order).start()
    west = roamer(hub, "west").connect().ready()
    term = hubs.etcd.get(leader_key(fmt.CONTROLLER))["term"]
    with within(10, f"placing after etcd's leader's {fault}"):
        getattr(victim, fault)()
        until(lambda: succeeds(lambda: hub.client.apply(job())))
        until(lambda: west.running)
    assert hubs.etcd.get(leader_key(fmt.CONTROLLER))["term"] == term
    until(west.renews)


def succeeds(action):
    try:
        return action()
    except errors.UnavailableError:
        return None


def test_a_hub_without_etcd_renews_no_lease_and_gives_no_orders(hubs, roamer):
    [own, *others] = hubs.etcd.members
    hub = hubs.add("--replica", "127.0.0.1:1", etcd_members=[own]).start()
    west = roamer(hub, "west").connect().ready()
    assert west.renews()
    for member in others:
        member.freeze()
    until(lambda: not west.renews())
    assert "lost etcd" in until(lambda: west.error).details()
    own.kill()
    west.parts.clear()
    west.connect()
    assert until(lambda: west.error).code() is grpc.StatusCode.UNAVAILABLE
    assert west.parts == []


@pytest.mark.long
def test_the_services_as_separate_processes(hubs, roamer):
    roles = ("api", "controller", "aggregator", "gateway", "gateway")
    launched = [hubs.add("--only", role).launch() for role in roles]
    api, controller, _, first, second = (hub.start() for hub in launched)
    first.client = second.client = api.client
    west = roamer(first, "west").connect().ready()
    api.client.apply(job())
    until(lambda: phase(api, "hyperjob", "llm") == "Running")
    assert west.renews()

    stub, request = LeaderServiceStub(controller.channel), leader_pb2.NoteHeartbeatRequest()
    for token in (api.config.token, west.credential):
        with pytest.raises(grpc.RpcError) as refusal:
            stub.NoteHeartbeat(request, metadata=bearer(token))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED

    alias = roamer(second, "alias", credential=join(second, "alias")).connect(member_id="west")
    assert until(lambda: alias.error).code() is grpc.StatusCode.ALREADY_EXISTS
    newer = roamer(second, "west", credential=west.credential, nodes=3).connect()
    assert until(lambda: west.error).code() is grpc.StatusCode.ABORTED
    until(lambda: api.client.get("cluster", "west").status.nodes.total == 3)
    assert newer.renews()
    assert phase(api, "cluster", "west") == "Ready"

    second.freeze()
    with within(11, "a frozen gateway reads as a disconnect"):
        until(lambda: phase(api, "cluster", "west") == "Disconnected")


@pytest.mark.long
def test_other_keys_are_refused_and_an_emptied_store_takes_the_same(hubs, roamer, tmp_path):
    hub = hubs.add().start()
    west = roamer(hub, "west").connect().ready()
    stranger = hubs.add("--pki-dir", tmp_path / "other").launch()
    assert stranger.process.wait(60) == 1
    assert "hubs with other keys" in stranger.log

    hubs.etcd.empty()
    until(lambda: west.error)
    west.connect().ready()
    # Another program's write moves etcd's revision on, unseen by the hub's watch.
    hubs.etcd.put("/elsewhere", b"1")
    assert names(hub.client.list("cluster")) == ["west"]

    hubs.add("--pki-dir", tmp_path / "other", "--replace-keys").start()
    assert hub.process.wait(60) == 1
    assert "hubs with other keys" in hub.log
