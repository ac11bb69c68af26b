"""Tests echoes during long orders, and the end of a silent stream."""

import itertools
import queue
import time

import grpc
import pytest

from hyperfed.transport import bearer
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_services.api.changes import bare_cluster
from tests.services.agents import ScriptedAgent
from tests.services.gateway.test_streams import bulky


def test_an_echo_overtakes_long_orders_and_silence_ends_the_stream(hub, client):
    west, requests = ScriptedAgent(hub, "west", nodes=100), queue.Queue()
    requests.put(pb.ConnectRequest(hello={"cluster": "west"}))
    for part in west.full_report():
        requests.put(pb.ConnectRequest(report=part))
    connect = GatewayServiceStub(hub.channel).Connect
    call = connect(iter(requests.get, None), metadata=bearer(west.credential), timeout=60)
    assert next(call).orders.full
    client.apply(bulky("big", 100, "west", 900 << 10))
    assert next(call).orders.more
    requests.put(pb.ConnectRequest(heartbeat={"sequence": 7}))
    spoke = time.monotonic()
    while (response := next(call)).HasField("orders"):
        assert response.orders.more, "all the orders came before the echo"
    assert response.heartbeat == pb.Heartbeat(sequence=7, renews_lease=True)
    assert next(call).HasField("orders")

    with pytest.raises(grpc.RpcError, match="stalled for 15 s"):
        list(call)
    assert 14 < time.monotonic() - spoke < 25
    requests.put(None)


@pytest.mark.long
def test_a_large_fleet_is_asked_for_fewer_heartbeats(hub, client):
    client.apply([bare_cluster(f"c{number}") for number in range(599)])
    west = ScriptedAgent(hub, "west")
    requests = [pb.ConnectRequest(hello={"cluster": "west"}), pb.ConnectRequest(heartbeat={})]
    pending = queue.Queue()
    connect = GatewayServiceStub(hub.channel).Connect
    outgoing = itertools.chain(requests, iter(pending.get, None))
    call = connect(outgoing, metadata=bearer(west.credential), timeout=60)
    echo = next(response.heartbeat for response in call if response.HasField("heartbeat"))
    pending.put(None)
    assert echo.pause_seconds == 10
