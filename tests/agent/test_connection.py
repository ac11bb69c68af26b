"""Tests joining a hub and staying in touch with it."""

import stat
from itertools import groupby

import grpc
import orjson
import pytest

from hyperfed.errors import AuthError, ConfigError
from hyperfed.transport import SERVER_NAME, JoinToken
from hyperfed_agent.connection import stream as connection
from hyperfed_agent.core.resources import NAMESPACE, QUEUE
from hyperfed_services.runtime.pki import Authority
from hyperfed_services.runtime.processes import free_port
from tests.agent.objects import CLUSTER, GPU
from tests.agent.rig import Relay
from tests.proxy import Ingress
from tests.support import eventually


async def test_joining_once_and_reporting_the_cluster(rig, kube):
    stream = await rig.start()
    system = await kube.get("/api/v1/namespaces/kube-system")
    assert (stream.hello.cluster, stream.hello.member_id) == (CLUSTER, system["metadata"]["uid"])
    assert stream.member.kubernetes_version.startswith("v1.")
    assert {"batch.volcano.sh/v1alpha1/Job", "batch/v1/Job"} <= set(stream.member.kinds)
    assert [node.allocatable[GPU] for node in stream.nodes.values() if node.ready] == [8000] * 4
    assert stream.fixtures[NAMESPACE.at("", "default")] == ""
    assert stream.fixtures[QUEUE.at("", "default")] == ""
    assert stat.S_IMODE((rig.settings.state_dir / "identity.json").stat().st_mode) == 0o600
    with pytest.raises(ConfigError, match="another agent is using"):
        await rig.run()

    for token in (rig.settings.join_token, None):
        await rig.stop()
        assert (await rig.start(join_token=token)).authorization == "Bearer credential-first"
    assert len(rig.gateway.joins) == 1
    await rig.stop()
    stream = await rig.start(join_token=rig.token("second"))
    assert stream.authorization == "Bearer credential-second"


async def test_the_hub_is_asked_for_by_its_own_name_and_then_by_the_fixed_one(rig):
    with Ingress(rig.settings.hubs[0], ["localhost", SERVER_NAME]) as ingress:
        (await rig.start(hubs=(ingress.named,))).end()
        await rig.next_stream()
    # The join, the first stream, and the second, which remembers.
    assert [name for name, _ in groupby(ingress.asked)] == ["localhost", SERVER_NAME] * 2


async def test_a_join_whose_answer_was_lost_is_repeated_after_a_restart(rig):
    rig.gateway.lose_join_answers = True
    rig.launch()
    await eventually(lambda: rig.gateway.joins)
    await rig.stop()
    rig.gateway.lose_join_answers = False
    await rig.start()
    assert len({join.nonce for join in rig.gateway.joins}) == 1


async def test_faults_that_retrying_cannot_mend(rig, tmp_path):
    with pytest.raises(ConfigError, match="give it a token"):
        await rig.run(join_token=None)
    with pytest.raises(ConfigError, match="damaged"):
        await rig.run(join_token="hfj1.cut")
    stranger = JoinToken("first", Authority(tmp_path / "other", "other").cert_pem)
    with pytest.raises(ConfigError, match="isn't signed by the CA"):
        await rig.run(join_token=stranger.encode())
    assert not rig.gateway.joins
    rig.gateway.nonces["first"] = "another agent's"
    with pytest.raises(AuthError, match="used or expired"):
        await rig.run()


async def test_a_state_folder_from_another_cluster_is_refused(rig):
    await rig.start()
    await rig.stop()
    path = rig.settings.state_dir / "identity.json"
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | {"member_id": "other"}))
    for token in (None, rig.token("second")):
        with pytest.raises(ConfigError, match="belongs to another cluster"):
            await rig.run(join_token=token)
    assert not any(stream.parts for stream in rig.gateway.streams[1:])


async def test_addresses_are_tried_in_turn_and_each_stream_starts_in_full(rig):
    first = await rig.start(hubs=(f"127.0.0.1:{free_port()}", *rig.settings.hubs))
    first.end()
    second = await rig.next_stream()
    assert second.parts[0].full
    assert second.nodes == first.nodes


async def test_a_silent_hub_is_left(rig, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.05)
    stream = await rig.start()
    await eventually(lambda: stream.heartbeats > 2)
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.5)
    before = stream.heartbeats
    await eventually(lambda: stream.heartbeats > before)
    stream.echoing = False
    assert (await rig.next_stream(reported=False)).hello == stream.hello


@pytest.mark.parametrize(
    ("code", "pause"),
    [
        (grpc.StatusCode.UNAUTHENTICATED, "REFUSED_SECONDS"),
        (grpc.StatusCode.ABORTED, "REPLACED_SECONDS"),
    ],
)
async def test_a_refused_agent_says_why_and_comes_back(rig, monkeypatch, caplog, code, pause):
    monkeypatch.setattr(connection, pause, 0.2)
    stream = await rig.start()
    monkeypatch.setattr(connection, "jittered", lambda *_: 3600)
    stream.end(code)
    await rig.next_stream()
    assert "the test said so" in caplog.text


async def test_trouble_with_the_api_server_is_told_and_cleared(rig, kubeconfig, tmp_path):
    async with Relay(kubeconfig, tmp_path / "config") as relay:
        stream = await rig.start(kubeconfig=relay.kubeconfig)
        relay.cut()
        await eventually(lambda: "can't reach" in stream.member.trouble)
        await rig.stop()
        rig.launch(kubeconfig=relay.kubeconfig)
        stream = await rig.next_stream(reported=False)
        await eventually(lambda: stream.parts)
        assert stream.member.trouble
        assert not stream.parts[0].full
        relay.mend()
        await eventually(lambda: stream.nodes and not stream.member.trouble)
        await rig.stop()


async def test_a_refusal_is_heard_although_the_agent_is_writing(rig, monkeypatch, caplog):
    monkeypatch.setattr(connection, "REFUSED_SECONDS", 0.001)
    monkeypatch.setattr(connection, "jittered", lambda *_: 0.001)
    monkeypatch.setattr(connection, "LISTEN_SECONDS", 30)
    stream = await rig.start()
    rig.gateway.turned_away = 0
    stream.end()
    await eventually(lambda: rig.gateway.turned_away > 51)
    assert caplog.text.count("refuses this agent: the cluster was removed") >= 50
