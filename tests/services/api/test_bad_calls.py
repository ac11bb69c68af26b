"""Tests what a client of its own making may send."""

import base64

import grpc
import orjson
import pytest

from hyperfed.transport import bearer
from hyperfed.v1 import api_pb2 as pb
from hyperfed.v1 import controller_pb2
from hyperfed.v1.api_pb2_grpc import ApiServiceStub
from tests.services.agents import join
from tests.services.objects import config_map

INVALID, NOT_FOUND = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND
BAD_JSON = [
    b"",
    b"{",
    b"null",
    b"[]",
    b"\xff\xfe",
    b'{"kind": 1}',
    b'{"apiVersion": "v1", "kind": "ConfigMap", "metadata": []}',
    b'{"a": "\\ud800"}',
    b'{"a": 1e999}',
    b'{"a":' * 200 + b"1" + b"}" * 200,
    b"[" * 100_000,
]


def page(token):
    return pb.ListRequest(kind="cm", page_token=base64.urlsafe_b64encode(token))


CALLS = [
    ("Get", pb.GetRequest(), INVALID, "no kind"),
    ("Get", pb.GetRequest(kind="hyperjbo", name="a"), INVALID, "did you mean hyperjob"),
    ("Get", pb.GetRequest(kind="x" * 100_000), INVALID, "no kind"),
    ("Get", pb.GetRequest(kind="cm"), INVALID, "name"),
    ("Get", pb.GetRequest(kind="cm", name="../\0" * 9999), NOT_FOUND, "no configmap"),
    ("List", pb.ListRequest(kind="cm", label_selector="a in ("), INVALID, "selector"),
    ("List", pb.ListRequest(kind="cm", page_token="é"), INVALID, "page token"),
    ("List", page(b"7"), INVALID, "page token"),
    ("List", page(b'[[], "", ""]'), INVALID, "page token"),
    ("Watch", pb.WatchRequest(), INVALID, "no kind"),
    ("Watch", pb.WatchRequest(kind="cm", resource_version="-1"), INVALID, "resource version"),
    ("Watch", pb.WatchRequest(kind="cm", resource_version="9" * 5000), INVALID, "version"),
    ("Delete", pb.DeleteRequest(kind="cm", name="a/b"), NOT_FOUND, "no configmap"),
    ("Patch", pb.PatchRequest(kind="cm", name="a", patch=b"{}"), NOT_FOUND, "no configmap"),
    ("CreateJoinToken", pb.CreateJoinTokenRequest(), INVALID, "name"),
    ("CreateJoinToken", pb.CreateJoinTokenRequest(cluster="a.b"), INVALID, "name"),
    ("CreateJoinToken", pb.CreateJoinTokenRequest(cluster="a", ttl_seconds=10**6), INVALID, "24"),
]


@pytest.mark.parametrize(("method", "message", "code", "words"), CALLS, ids=range(len(CALLS)))
def test_bad_fields(hub, method, message, code, words):
    error = hub.refusal(method, message)
    assert error.code() is code
    assert words in error.details()


def test_bad_json(hub, client):
    client.apply(config_map())
    for data in BAD_JSON:
        calls = {
            "Apply": pb.ApplyRequest(objects=[data]),
            "Plan": controller_pb2.PlanRequest(objects=[data]),
            "Patch": pb.PatchRequest(kind="cm", name="settings", patch=data),
        }
        for method, request in calls.items():
            assert hub.refusal(method, request).code() is INVALID, (method, data[:50])


def test_bytes_that_are_no_message(hub):
    unary = hub.channel.unary_unary("/hyperfed.v1.ApiService/Get")
    stream = hub.channel.stream_unary("/hyperfed.v1.GatewayService/Connect")
    calls = [(unary, b"\xff", hub.config.token), (stream, iter([b"\xff"]), join(hub, "west"))]
    for method, request, token in calls:
        with pytest.raises(grpc.RpcError) as caught:
            method(request, metadata=bearer(token), timeout=30)
        assert caught.value.code() is INVALID


def test_many_faults_fit_into_the_trailers_that_grpc_allows_by_default(hub):
    faulty = orjson.dumps(config_map("É" * 90))
    trust = grpc.ssl_channel_credentials(hub.config.ca_pem.encode())
    with grpc.secure_channel(hub.address, trust) as channel:
        apply = ApiServiceStub(channel).Apply
        with pytest.raises(grpc.RpcError) as caught:
            apply(pb.ApplyRequest(objects=[faulty] * 200), metadata=bearer(hub.config.token))
    assert caught.value.code() is INVALID
