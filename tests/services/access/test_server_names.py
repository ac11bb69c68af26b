"""Tests the name that clients ask for in a TLS handshake, and who may pass for the hub."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest
from cryptography import x509

from hyperfed import AsyncClient, Client, ConfigError
from hyperfed.config import ClientConfig
from hyperfed.transport import SERVER_NAME, open_channel
from hyperfed.v1 import gateway_pb2
from hyperfed_agent.connection.identity import _call_join
from hyperfed_services.access.credentials import Keys
from hyperfed_services.runtime.pki import Authority
from hyperfed_services.server.listener import _credentials
from hyperfed_services.settings import HubSettings
from tests.proxy import Ingress
from tests.services.objects import config_map


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "hyperfed")


@contextmanager
def server(authority, names):
    """Gives its address, and the list of calls that have reached it."""
    calls, files = [], authority.issue("server", names)

    class Anything(grpc.GenericRpcHandler):
        def service(self, details):
            calls.append(details.method)
            return grpc.unary_unary_rpc_method_handler(lambda request, context: b"")

    served = grpc.server(ThreadPoolExecutor(2), [Anything()])
    tls = grpc.ssl_server_credentials([(files.key.read_bytes(), files.cert.read_bytes())])
    port = served.add_secure_port("127.0.0.1:0", tls)
    served.start()
    try:
        yield f"127.0.0.1:{port}", calls
    finally:
        served.stop(None)


async def by_sdk(address, ca_pem):
    async with AsyncClient(ClientConfig((address,), "t", ca_pem), timeout=10) as client:
        calls = [asyncio.create_task(client.whoami()) for _ in range(5)]
        await asyncio.wait(calls)
    await asyncio.gather(*calls)


async def by_blocking_sdk(address, ca_pem):
    with (
        Client(ClientConfig((address,), "t", ca_pem), timeout=10) as client,
        ThreadPoolExecutor(5) as pool,
    ):
        list(pool.map(lambda _: client.whoami(), range(5)))


async def by_joining(address, ca_pem):
    await _call_join([address], ca_pem, gateway_pb2.JoinRequest(), False)


callers = pytest.mark.parametrize("call", [by_sdk, by_blocking_sdk, by_joining])


@callers
@pytest.mark.parametrize(
    ("certified", "routed"),
    [
        (["localhost", SERVER_NAME], ["localhost"]),
        ([SERVER_NAME], ["localhost", SERVER_NAME]),
        (["localhost", SERVER_NAME], [SERVER_NAME]),
    ],
    ids=["by its own name", "an alias that the hub doesn't know", "only by the fixed name"],
)
async def test_the_hub_is_reached_through_an_ingress(authority, call, certified, routed):
    with server(authority, certified) as (address, calls), Ingress(address, routed) as ingress:
        await call(ingress.named, authority.cert_pem)
    assert calls
    assert (ingress.asked[0], set(ingress.asked)) == ("localhost", {"localhost", *routed})


@callers
async def test_a_name_that_the_certificate_lacks_is_named(authority, call):
    with (
        server(authority, [SERVER_NAME]) as (address, _),
        Ingress(address, ["localhost"]) as ingress,
        pytest.raises(ConfigError, match="--tls-san localhost"),
    ):
        await call(ingress.named, authority.cert_pem)


@callers
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
async def test_no_other_certificate_of_the_ca_passes_for_the_hub(authority, call, host):
    with (
        server(authority, ["localhost", "127.0.0.1"]) as (address, calls),
        pytest.raises(ConfigError, match="isn't a hub's"),
    ):
        await call(address.replace("127.0.0.1", host), authority.cert_pem)
    assert calls == []


async def test_hubs_ask_each_other_by_name(authority):
    with (
        server(authority, ["localhost", SERVER_NAME]) as (address, _),
        Ingress(address, ["localhost"]) as ingress,
    ):
        async with open_channel(ingress.named, authority.cert_pem) as channel:
            assert await channel.unary_unary("/any/Call")(b"", timeout=10) == b""


def test_a_stream_finds_the_name_that_is_routed(hub):
    hub.client.apply(config_map())
    with (
        Ingress(hub.address, [SERVER_NAME]) as ingress,
        Client(replace(hub.config, hubs=(ingress.named,))) as client,
    ):
        assert next(client.watch("cm")).type == "ADDED"


def test_the_certificate_has_every_name_that_the_hub_hands_out(tmp_path):
    flags = {"load_balancer": "LB.test:443", "replicas": ("b.test:1",), "gateways": ("g.test:1",)}
    settings = HubSettings(tmp_path, advertise="a.test:1", tls_sans=("alias.test",), **flags)
    _credentials(settings, Keys(tmp_path), "127.0.0.1")
    cert = x509.load_pem_x509_certificate((tmp_path / "tls" / "hub.crt").read_bytes())
    names = cert.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    own = {f"{name}.test" for name in ("a", "b", "g", "lb", "alias")}
    assert set(names.get_values_for_type(x509.DNSName)) == {*own, "localhost", SERVER_NAME}
