"""Tests agents' credentials: their renewal, their expiry and their end."""

import queue
import time

import grpc
import pytest

from hyperfed.transport import bearer
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_services.access.credentials import Keys
from tests.services.access.test_security import hello, secret_of
from tests.services.agents import join
from tests.support import until

DAY_MS = 24 * 3600 * 1000


def offered(hub, credential):
    """The first new credential on a stream that asks for them."""
    requests = queue.Queue()
    requests.put(pb.ConnectRequest(hello={"cluster": "west", "renews": True}))
    stub = GatewayServiceStub(hub.channel)
    call = stub.Connect(iter(requests.get, None), metadata=bearer(credential), timeout=10)
    try:
        return next(response.credential for response in call if response.credential)
    finally:
        call.cancel()
        requests.put(None)


def refusal(hub, credential):
    error = hub.refusal("Connect", hello("west"), credential)
    assert error.code() is grpc.StatusCode.UNAUTHENTICATED
    return error.details()


def aged(hub, credential, days):
    keys = Keys(hub.folder)
    cluster, serial, issued = keys.verify_credential(credential)
    return keys.credential(cluster, serial, issued - days * DAY_MS)


@pytest.fixture
def credential(hub):
    request = pb.JoinRequest(secret=secret_of(hub), nonce="mine", renews=True)
    return hub.call("Join", request, "").credential


def test_a_credential_is_renewed_until_it_has_expired(hub, credential, member):
    assert "has expired" in refusal(hub, aged(hub, credential, 91))
    renewed = offered(hub, aged(hub, credential, 89))
    assert Keys(hub.folder).verify_credential(renewed).issued / 1000 == pytest.approx(
        time.time(), abs=30
    )
    member("west", credential=renewed)


def test_a_copy_ends_when_the_agent_connects_with_a_renewed_credential(hub, credential, member):
    copy = aged(hub, credential, 2)
    unsaved, renewed = offered(hub, copy), offered(hub, copy)
    member("west", credential=renewed).close()
    for dead in (copy, unsaved):
        assert "a later credential of west is in use" in refusal(hub, dead)
    member("west", credential=renewed)


@pytest.mark.parametrize("way", ["report", "answer"])
def test_a_copy_ends_although_the_stream_stays_open(hub, credential, way):
    def answer(token):
        request = iter([pb.AnswerRequest(question_id="none")])
        return hub.refusal("Answer", request, token).details()

    copy, requests = aged(hub, credential, 2), queue.Queue()
    requests.put(pb.ConnectRequest(hello={"cluster": "west", "renews": True}))
    stub = GatewayServiceStub(hub.channel)
    call = stub.Connect(iter(requests.get, None), metadata=bearer(copy), timeout=30)
    renewed = next(response.credential for response in call if response.credential)
    assert "later credential" not in answer(copy)
    if way == "report":
        requests.put(pb.ConnectRequest(credential=renewed))
    else:
        answer(renewed)
    until(lambda: "later credential" in answer(copy))
    requests.put(pb.ConnectRequest(heartbeat={"sequence": 7}))
    assert next(response for response in call if response.heartbeat.sequence == 7)
    call.cancel()
    requests.put(None)


def test_showing_a_copy_again_does_not_keep_it_valid(hub, credential):
    first, copy, latest = (aged(hub, credential, days) for days in (4, 3, 2))
    requests = queue.Queue()

    def echo(sequence):
        requests.put(pb.ConnectRequest(heartbeat={"sequence": sequence}))
        assert next(response for response in call if response.heartbeat.sequence == sequence)

    def answer():
        request = iter([pb.AnswerRequest(question_id="none")])
        return hub.refusal("Answer", request, copy).details()

    requests.put(pb.ConnectRequest(hello={"cluster": "west", "renews": True}))
    stub = GatewayServiceStub(hub.channel)
    call = stub.Connect(iter(requests.get, None), metadata=bearer(first), timeout=30)
    echo(1)
    # While etcd is stopped the hub can revoke nothing, so it sees all three before it acts.
    (etcd := hub.etcd).suspend()
    try:
        for shown in (copy, latest, copy):
            requests.put(pb.ConnectRequest(credential=shown))
        echo(2)
    finally:
        etcd.resume()
    until(lambda: "later credential" in answer(), timeout=10)
    call.cancel()
    requests.put(None)


def test_removing_the_cluster_ends_every_renewal(hub, credential):
    renewed = offered(hub, aged(hub, credential, 2))
    hub.client.delete("cluster/west")
    for dead in (credential, renewed):
        assert "was removed" in refusal(hub, dead)


def test_one_without_expiry_lasts_until_its_successor_is_used(hub, member):
    lasting = join(hub, "west")
    offered(hub, lasting)  # The agent failed to save this one.
    member("west", credential=offered(hub, lasting))
    assert "join it again" in refusal(hub, lasting)


def test_an_unused_successor_ends_with_the_cluster(hub):
    successor = offered(hub, join(hub, "west"))
    hub.client.delete("cluster/west")
    assert "was removed" in refusal(hub, successor)


@pytest.mark.long
def test_without_a_lifetime_agents_get_back_what_an_older_hub_reads(own_hub):
    hub = own_hub("--credential-ttl", "0")
    lasting, keys = join(hub, "west"), Keys(hub.folder)
    ancient = keys.credential(*keys.verify_credential(lasting)[:2], 1)
    assert offered(hub, ancient) == lasting
