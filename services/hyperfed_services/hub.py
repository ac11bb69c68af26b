"""Puts the four services together in one process, behind one address."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import filelock
import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hyperfed.config import ClientConfig
from hyperfed.errors import ConfigError, HyperfedError, UnavailableError
from hyperfed.transport import MAX_MESSAGE_BYTES, SERVER_NAME
from hyperfed.v1 import aggregator_pb2_grpc, api_pb2_grpc, controller_pb2_grpc, gateway_pb2_grpc
from hyperfed_services.aggregator import Aggregator
from hyperfed_services.api.service import Api
from hyperfed_services.api.views import Views
from hyperfed_services.api.writer import Writer
from hyperfed_services.controller import Controller
from hyperfed_services.credentials import Enrolment, Keys
from hyperfed_services.gateway.service import Gateway
from hyperfed_services.own_etcd import OwnEtcd
from hyperfed_services.pki import LOOPBACK
from hyperfed_services.planning import Planning
from hyperfed_services.rpc import Guard
from hyperfed_services.settings import HubSettings
from hyperfed_services.store.etcd import Etcd
from hyperfed_services.store.leadership import Leadership
from hyperfed_services.store.mirror import RETRY_SECONDS, Mirror

log = logging.getLogger(__name__)

SERVICES = tuple(
    f"hyperfed.v1.{name}Service" for name in ("Api", "Controller", "Gateway", "Aggregator")
)
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    # A fixed window bounds what a caller can make the hub buffer before its token is checked.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    # Or a second hub could share the port, and get half of the calls.
    ("grpc.so_reuseport", 0),
)
_COMPLAINT_SECONDS = 5
_ADDRESS = re.compile(r"([\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)


async def run_hub(settings: HubSettings) -> None:
    """Serve until cancelled. Raises a HyperfedError if the hub can't go on."""
    _check(settings)
    with _locked(settings.data_dir):
        try:
            async with asyncio.TaskGroup() as tasks:
                if (store := settings.etcd) is None:
                    own = OwnEtcd(settings.data_dir / "etcd")
                    tasks.create_task(own.run(), name="etcd")
                    store = own.settings
                tasks.create_task(_serve(settings, Etcd(store)), name="hub")
        except* HyperfedError as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None


def _check(settings: HubSettings) -> None:
    for flag, address in (("--listen", settings.listen), ("--advertise", settings.advertise)):
        match = _ADDRESS.fullmatch(address)
        if (address or flag == "--listen") and not (match and int(match["port"]) < 65536):
            raise ConfigError(f"{flag} {address!r} is not an address such as 127.0.0.1:7443")
    endpoints = settings.etcd.endpoints if settings.etcd else ()
    if settings.etcd and not endpoints:
        raise ConfigError("--etcd names no address")
    if not settings.plaintext and any(address.startswith("http://") for address in endpoints):
        raise ConfigError("an etcd without TLS needs --insecure-plaintext")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "hub.lock").acquire(timeout=1)
    except filelock.Timeout:
        raise ConfigError(f"another hub is running on {folder}") from None
    except OSError as error:
        raise ConfigError(f"can't use {folder} as data folder: {error.strerror}") from None
    with lock:
        yield


async def _serve(settings: HubSettings, etcd: Etcd) -> None:
    async with AsyncExitStack() as stack:
        stack.push_async_callback(etcd.close)
        keys, mirror = Keys(settings.data_dir), Mirror(etcd)
        await _load(mirror)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(mirror.follow(), name="mirror")
        leadership = Leadership(mirror, keys.identity)
        await leadership.acquire()
        stack.push_async_callback(leadership.resign)
        tasks.create_task(leadership.keep(), name="leadership")

        enrolment = Enrolment(mirror, keys)
        writer = Writer(mirror, enrolment)
        controller = Controller(mirror, leadership, settings.hold_after)
        aggregator = Aggregator(mirror, leadership)
        gateway = Gateway(mirror, enrolment, writer.register, [controller, aggregator])
        views = Views(mirror, controller, gateway.last_heard)
        api = Api(mirror, writer, views, enrolment, keys.authority.cert_pem)
        planning = Planning(controller.scheduler, writer)
        tasks.create_task(controller.run(), name="controller")
        tasks.create_task(aggregator.run(), name="aggregator")

        server = grpc.aio.server(interceptors=[Guard(keys.check_client)], options=_SERVER_OPTIONS)
        api_pb2_grpc.add_ApiServiceServicer_to_server(api, server)
        controller_pb2_grpc.add_ControllerServiceServicer_to_server(planning, server)
        gateway_pb2_grpc.add_GatewayServiceServicer_to_server(gateway, server)
        aggregator_pb2_grpc.add_AggregatorServiceServicer_to_server(aggregator, server)
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        names = (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        _bind(server, settings, keys)
        await server.start()
        stack.push_async_callback(server.stop, None)
        await _report_health(checks, mirror)


async def _load(mirror: Mirror) -> None:
    complained = time.monotonic()
    while True:
        try:
            return await mirror.load()
        except UnavailableError as error:
            if time.monotonic() - complained > _COMPLAINT_SECONDS:
                log.warning("waiting for etcd: %s", error)
                complained = time.monotonic()
            await asyncio.sleep(RETRY_SECONDS / 2)


def _bind(server: grpc.aio.Server, settings: HubSettings, keys: Keys) -> None:
    host = settings.listen.rpartition(":")[0]
    try:
        if settings.plaintext:
            log.warning("serving without TLS: tokens and Secrets can be read on the way")
            port = server.add_insecure_port(settings.listen)
        else:
            named = [settings.advertise.rpartition(":")[0].strip("[]"), host.strip("[]")]
            hosts = dict.fromkeys([SERVER_NAME, *LOOPBACK, *filter(None, named)])
            tls = keys.authority.issue("hub", list(hosts))
            pair = tls.key.read_bytes(), tls.cert.read_bytes()
            port = server.add_secure_port(settings.listen, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise ConfigError(f"can't listen on {settings.listen}; is it in use?") from None
    address = settings.advertise or f"{'127.0.0.1' if host in ('0.0.0.0', '[::]') else host}:{port}"
    config = settings.data_dir / "config.yaml"
    ca_pem = "" if settings.plaintext else keys.authority.cert_pem
    ClientConfig((address,), keys.admin_token, ca_pem, settings.plaintext).save(config)
    log.info("listening on %s:%d; clients use --config %s", host, port, config)


async def _report_health(checks: health.aio.HealthServicer, mirror: Mirror) -> None:
    """Serving while in touch with etcd."""
    statuses = health_pb2.HealthCheckResponse
    told = None
    while True:
        if (healthy := mirror.healthy) != told:
            for name in ("", *SERVICES):
                await checks.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)
            told = healthy
        await asyncio.sleep(0.5)
