"""Tests who may call the hub, and what keeps others out."""

import stat
import time
from dataclasses import replace

import grpc
import pytest
from google.protobuf import message_factory

from hyperfed import AuthError, Client, ConfigError, UnavailableError
from hyperfed.transport import JoinToken
from hyperfed.v1 import aggregator_pb2, api_pb2, controller_pb2, gateway_pb2
from hyperfed_services.runtime.pki import Authority
from tests.services.agents import ScriptedAgent, join
from tests.services.objects import job
from tests.support import until

UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
CLIENT_METHODS = [
    method
    for module in (api_pb2, controller_pb2, aggregator_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


def secret_of(hub, cluster="west", **options):
    return JoinToken.decode(hub.client.create_join_token(cluster, **options).token).secret


def joining(secret, nonce="mine"):
    return gateway_pb2.JoinRequest(secret=secret, nonce=nonce)


def hello(cluster):
    return iter([gateway_pb2.ConnectRequest(hello={"cluster": cluster})])


@pytest.mark.parametrize("method", CLIENT_METHODS, ids=lambda method: method.name)
def test_every_client_call_needs_the_token(hub, method):
    request = message_factory.GetMessageClass(method.input_type)()
    for token in ("", "wrong", hub.config.token[:-1], join(hub, "west"), secret_of(hub)):
        assert hub.refusal(method.name, request, token).code() is UNAUTHENTICATED


def test_a_stream_needs_the_credential_of_its_own_cluster(hub):
    credential, _ = join(hub, "west"), join(hub, "east")
    renamed = credential.replace("west", "east")
    for token in ("", "wrong", hub.config.token, secret_of(hub, "east"), credential, renamed):
        assert hub.refusal("Connect", hello("east"), token).code() is UNAUTHENTICATED


def test_an_agent_has_no_say_about_the_children_of_another(client, member):
    west, east = member("west"), member("east")
    [llm] = client.apply(job(clusterNames=["west"]))
    client.wait(llm, condition="Running", timeout=30)
    [report] = west.full_report()[-1].children
    report.phase = "Failed"
    east.send(report=gateway_pb2.Report(children=[report]))
    east.sync()
    assert [(stray.cluster, stray.name) for stray in client.strays()] == [("east", "llm-trainer-0")]
    west.finish()
    assert client.wait(llm, timeout=30).status.phase == "Completed"
    assert east.manifests == {}


def test_a_join_token_works_for_one_agent(hub):
    secret = secret_of(hub)
    assert hub.refusal("Join", joining(secret, ""), "").code() is UNAUTHENTICATED
    first = hub.call("Join", joining(secret), "")
    assert first.cluster == "west"
    assert hub.call("Join", joining(secret), "") == first
    for request in (joining(secret, "theirs"), joining(secret, ""), joining("made-up")):
        assert hub.refusal("Join", request, "").code() is UNAUTHENTICATED


def test_a_join_token_expires(hub, client):
    invitation = client.create_join_token("west", ttl=1)
    until(lambda: time.time() > invitation.expires_at.timestamp() + 1)
    error = hub.refusal("Join", joining(JoinToken.decode(invitation.token).secret), "")
    assert "expired" in error.details()


def test_joining_anew_ends_the_old_credential(hub, member):
    old = member("west")
    secret_of(hub)
    old.sync()
    member("west")
    assert until(lambda: old.error).code() is UNAUTHENTICATED
    assert hub.refusal("Connect", hello("west"), old.credential).code() is UNAUTHENTICATED


def test_removing_a_cluster_ends_its_credential_and_all_its_join_tokens(hub, client):
    credential, secrets = join(hub, "west"), [secret_of(hub) for _ in range(60)]
    client.delete("cluster/west")
    client.create_join_token("west")
    assert hub.refusal("Connect", hello("west"), credential).code() is UNAUTHENTICATED
    assert {hub.refusal("Join", joining(s), "").code() for s in secrets} == {UNAUTHENTICATED}


def test_a_client_with_wrong_settings_is_told_which(hub, tmp_path):
    cases = [
        ({"token": "wrong"}, AuthError, "not valid"),
        ({"token": ""}, AuthError, "needs a token"),
        ({"ca_pem": Authority(tmp_path, "hyperfed").cert_pem}, ConfigError, "isn't signed by"),
        ({"ca_pem": ""}, ConfigError, "plain text isn't allowed"),
        ({"ca_pem": "nonsense"}, ConfigError, "not a PEM certificate"),
        ({"plaintext": True}, UnavailableError, "does it use TLS"),
    ]
    for change, error, words in cases:
        client = Client(replace(hub.config, **change), timeout=1)
        with client, pytest.raises(error, match=words):
            client.list("cm")


def test_plain_text_works_when_both_sides_ask_for_it(own_hub):
    hub = own_hub("--insecure-plaintext")
    assert "without TLS" in hub.log
    agent = ScriptedAgent(hub, "west").connect().ready()
    hub.client.apply(job())
    until(lambda: agent.running)
    agent.close()
    assert hub.refusal("List", api_pb2.ListRequest(kind="hj"), "").code() is UNAUTHENTICATED
    ca_pem = (hub.folder / "pki" / "ca.crt").read_text()
    strict = Client(replace(hub.config, plaintext=False, ca_pem=ca_pem), timeout=1)
    with strict, pytest.raises(UnavailableError, match="doesn't use TLS"):
        strict.list("hj")


def test_only_the_owner_can_read_the_secrets(hub):
    paths = [hub.folder, hub.config_path, hub.folder / "etcd", *hub.folder.glob("**/pki/*")]
    assert {"admin.token", "agents.key", "ca.key", "client.key"} <= {path.name for path in paths}
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_no_token_is_logged(hub, member):
    credential = member("west").credential
    assert "west" in hub.log
    assert credential not in hub.log
    assert hub.config.token not in hub.log
