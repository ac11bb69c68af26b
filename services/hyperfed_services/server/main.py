"""Puts the four services, or some of them, together in one process behind one address."""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hyperfed.config import ClientConfig
from hyperfed.errors import ConfigError, UnavailableError
from hyperfed.health import Readiness, serve_health
from hyperfed.transport import MAX_MESSAGE_BYTES, open_channel
from hyperfed.v1 import (
    access_pb2_grpc,
    aggregator_pb2_grpc,
    api_pb2_grpc,
    backup_pb2_grpc,
    controller_pb2_grpc,
    dashboard_pb2_grpc,
    gateway_pb2_grpc,
    inquiry_pb2_grpc,
    leader_pb2_grpc,
    logs_pb2_grpc,
    tree_pb2_grpc,
)
from hyperfed_services.access.admin_token import follow_admin_token
from hyperfed_services.access.audit import AuditLog
from hyperfed_services.access.credentials import AgentCredentials, Keys
from hyperfed_services.access.setup import access_control
from hyperfed_services.api.agent_proxy import AgentProxy, AgentProxyService
from hyperfed_services.api.planning import Planning, Strays
from hyperfed_services.api.service import Api
from hyperfed_services.api.trees import Trees
from hyperfed_services.api.views import Views
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.bridge.refusals import RefusalRecords
from hyperfed_services.bridge.scope import Scope
from hyperfed_services.controllers import dry_runs
from hyperfed_services.controllers.aggregator import Aggregator
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.controllers.flows.cache import FlowCache
from hyperfed_services.controllers.flows.driver import drive_flows
from hyperfed_services.dashboard.hosting import check_dashboard, host_dashboard
from hyperfed_services.dashboard.pages import Pages
from hyperfed_services.dashboard.service import Dashboard
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.election.elector import Chore, Elector
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.gateway.failures import sweep
from hyperfed_services.gateway.service import Gateway
from hyperfed_services.logs.service import Logs
from hyperfed_services.maintenance.backup import Backups
from hyperfed_services.maintenance.compaction import compact_history
from hyperfed_services.maintenance.encryption import (
    discard_unreadable,
    follow_keys,
    rewrite_records,
)
from hyperfed_services.maintenance.retention import expire_workloads
from hyperfed_services.runtime.gc import HeapFreezer, blocks_for
from hyperfed_services.server.data_dir import open_store
from hyperfed_services.server.listener import Listener
from hyperfed_services.settings import PARTS, HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import UnreadableError
from hyperfed_services.store.etcd import StoreFullError
from hyperfed_services.store.mirror import RETRY_SECONDS, Mirror
from hyperfed_services.store.seal import bind_keys
from hyperfed_services.telemetry.calls import call_observers
from hyperfed_services.telemetry.gauges import offer_gauges

if TYPE_CHECKING:
    from hyperfed_services.bridge.bridge import Bridge

log = logging.getLogger(__name__)

_GRPC_SERVICES = {
    "api": ("Api", "Controller", "Aggregator", "Backup", "Tree", "Log", "Access", "Dashboard"),
    "gateway": ("Gateway", "Inquiry"),
    "controller": ("Leader",),
    "aggregator": ("Leader",),
}
SERVICES = tuple(
    {f"hyperfed.v1.{name}Service": None for names in _GRPC_SERVICES.values() for name in names}
)
"""All that a whole hub serves."""
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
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
    readiness = Readiness()
    async with serve_health(settings.health_listen, readiness), open_store(settings) as etcd:
        mirror, freezer = Mirror(etcd), HeapFreezer()
        freezer.needed = partial(_blocks_needed, mirror)
        with freezer.in_force():
            await _serve(settings, mirror, readiness)


def _blocks_needed(mirror: Mirror) -> int:
    summaries = mirror.plain[fmt.SUMMARIES].values()
    return blocks_for(mirror.records, sum(s.get("nodes", {}).get("total", 0) for s in summaries))


def _check(settings: HubSettings) -> None:
    addresses = [("--listen", settings.listen), ("--advertise", settings.advertise)]
    addresses += [("--load-balancer", settings.load_balancer)]
    addresses += [("--replica", address) for address in settings.replicas]
    addresses += [("--gateway", address) for address in settings.gateways]
    for flag, address in addresses:
        match = _ADDRESS.fullmatch(address)
        if (address or flag == "--listen") and not (match and int(match["port"]) < 65536):
            raise ConfigError(f"{flag} {address!r} is not an address such as 127.0.0.1:7443")
    if not 0 <= settings.rate_limit < math.inf:
        raise ConfigError("--rate-limit is a number of calls a second, or 0 for no limit")
    if unknown := set(settings.services) - set(PARTS):
        raise ConfigError(f"--only takes {', '.join(PARTS)}, and not {min(unknown)}")
    Scope.of(settings)
    check_dashboard(settings)
    if not settings.etcd and _has_peers(settings):
        raise ConfigError("--only and --replica need --etcd: a hub's own etcd serves only that hub")


def _has_peers(settings: HubSettings) -> bool:
    return bool(settings.replicas) or set(settings.services) != set(PARTS)


async def _serve(settings: HubSettings, mirror: Mirror, readiness: Readiness) -> None:
    keys, etcd = Keys(settings.data_dir, settings.pki_dir), mirror.etcd
    cipher = etcd.cipher = keys.cipher(plain=settings.plain_secrets)
    await _load(mirror, keys, settings)
    leader_service, agent_credentials = (
        LeaderService(mirror),
        AgentCredentials(mirror, keys, settings.credential_ttl),
    )
    dial = partial(
        open_channel, ca_pem=keys.authority.cert_pem, plaintext=settings.plaintext, watchful=True
    )
    leaders, writer = (
        LeaderClient(mirror, leader_service, dial, keys.peer_token),
        ObjectWriter(mirror, agent_credentials),
    )
    flows = FlowCache(mirror, writer)
    offer_gauges(mirror, leader_service, settings.services, partial(_obstacle, mirror))
    async with AsyncExitStack() as stack:
        access = await stack.enter_async_context(access_control(settings, keys, mirror))
        interceptors = [*call_observers(), access.guard]
        server = grpc.aio.server(interceptors=interceptors, options=_SERVER_OPTIONS)
        port = Listener(server, settings, keys)
        address = port.address
        await stack.enter_async_context(host_dashboard(settings, keys.authority.cert_pem, address))
        stack.push_async_callback(leaders.close)
        views = Views(mirror, leaders, flows)
        bridge = await stack.enter_async_context(_bridge(settings, mirror, writer, views))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(mirror.follow(), name="mirror")
        with suppress(UnavailableError):
            await mirror.sync()
        tasks.create_task(_keep_sealed(mirror, keys), name="seal")
        tasks.create_task(mirror.batches.finish_abandoned(), name="batches")
        tasks.create_task(follow_keys(cipher), name="keys")
        gateway = None
        if "gateway" in settings.services:
            register = partial(writer.register, unconfirmed=True)
            gateway = Gateway(mirror, agent_credentials, register, leaders, address)
            gateway_pb2_grpc.add_GatewayServiceServicer_to_server(gateway, server)
            inquiry_pb2_grpc.add_InquiryServiceServicer_to_server(
                AgentProxyService(gateway), server
            )
            # A lone hub's agents have nowhere better to go.
            if settings.etcd and (_has_peers(settings) or len(settings.etcd.endpoints) > 1):
                tasks.create_task(gateway.disconnect_without_etcd(), name="gateway")
        proxy = AgentProxy(gateway, leaders, dial, keys.peer_token)
        leader_service.ask = partial(dry_runs.ask, proxy)
        if "api" in settings.services:
            api = Api(mirror, writer, views, agent_credentials, keys.authority.cert_pem)
            trees, logs = Trees(mirror, views, leaders, proxy), Logs(mirror, proxy)
            dashboard = Dashboard(mirror, Pages(mirror, views, flows, trees, logs))
            dashboard_pb2_grpc.add_DashboardServiceServicer_to_server(dashboard, server)
            planning = Planning(mirror, leaders, writer)
            api_pb2_grpc.add_ApiServiceServicer_to_server(api, server)
            controller_pb2_grpc.add_ControllerServiceServicer_to_server(planning, server)
            aggregator_pb2_grpc.add_AggregatorServiceServicer_to_server(Strays(leaders), server)
            backup_pb2_grpc.add_BackupServiceServicer_to_server(Backups(etcd, cipher), server)
            access_pb2_grpc.add_AccessServiceServicer_to_server(access.service, server)
            logs_pb2_grpc.add_LogServiceServicer_to_server(logs, server)
            tree_pb2_grpc.add_TreeServiceServicer_to_server(trees, server)
        electors = _electors(
            settings, mirror, leader_service, writer, flows, bridge, keys.identity, address
        )
        if electors:
            leader_pb2_grpc.add_LeaderServiceServicer_to_server(leader_service, server)
        for elector in electors:
            tasks.create_task(elector.run(), name=elector.role)
            await elector.decided.wait()

        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        served = {f"hyperfed.v1.{n}Service" for s in settings.services for n in _GRPC_SERVICES[s]}
        names = (
            *(name for name in SERVICES if name in served),
            health.SERVICE_NAME,
            reflection.SERVICE_NAME,
        )
        reflection.enable_server_reflection(names, server)
        await port.serve()
        stack.push_async_callback(server.stop, None)
        _announce(settings, keys, address)
        rewrite = partial(_write_configs, settings, keys, address)
        tasks.create_task(follow_admin_token(keys, mirror, rewrite), name="admin-token")
        readiness.obstacle = partial(_obstacle, mirror)
        await _report_health(checks, served, mirror)


@asynccontextmanager
async def _bridge(
    settings: HubSettings, mirror: Mirror, writer: ObjectWriter, views: Views
) -> AsyncIterator["Bridge | None"]:
    if not (scope := Scope.of(settings)) or fmt.CONTROLLER not in settings.services:
        yield None
        return
    # A hub without a control cluster does without an HTTP client.
    from hyperfed.kube import KubeClient
    from hyperfed_services.bridge.bridge import Bridge

    opening = KubeClient.open(settings.kubeconfig, allow_plaintext=settings.plaintext)
    async with await opening as client:
        yield Bridge(client, scope, mirror, writer, views)


def _electors(
    settings: HubSettings,
    mirror: Mirror,
    leader_service: LeaderService,
    writer: ObjectWriter,
    flows: FlowCache,
    bridge: "Bridge | None",
    identity: str,
    address: str,
) -> list[Elector]:
    chores: list[Chore] = [
        partial(sweep, mirror),
        partial(dry_runs.ask_about_waiting, leader_service),
    ]
    if not bridge:
        chores.append(RefusalRecords(mirror).drop_all)
    if mirror.etcd.cipher:
        chores.append(partial(rewrite_records, mirror.etcd, mirror.etcd.cipher))
    if settings.history:
        chores.append(partial(compact_history, mirror.etcd, settings.history))
    if settings.retention:
        spared = bridge.awaits if bridge else None
        chores.append(partial(expire_workloads, mirror, writer, settings.retention, spared))
    controller = partial(Controller, mirror, hold_after=settings.hold_after)
    both = [
        Elector(fmt.CONTROLLER, mirror, leader_service, identity, address, controller, chores),
        Elector(
            fmt.AGGREGATOR, mirror, leader_service, identity, address, partial(Aggregator, mirror)
        ),
    ]
    both[0].duties = [partial(drive_flows, mirror, flows), *([bridge.run] if bridge else [])]
    return [elector for elector in both if elector.role in settings.services]


async def _keep_sealed(mirror: Mirror, keys: Keys) -> None:
    """The store may be emptied, or given to other keys, while this hub runs."""
    while True:
        await asyncio.sleep(1)
        if mirror.plain[fmt.GUARDS].get(fmt.SEAL) != {"keys": keys.fingerprint}:
            with suppress(UnavailableError, StoreFullError):
                await bind_keys(mirror.etcd, keys.fingerprint)


async def _load(mirror: Mirror, keys: Keys, settings: HubSettings) -> None:
    complained = time.monotonic()
    while True:
        try:
            # Loading comes first: it refuses a newer format before anything is written.
            await _load_readable(mirror, settings)
            with suppress(StoreFullError):
                await bind_keys(mirror.etcd, keys.fingerprint, replace=settings.replace_keys)
            return
        except UnavailableError as error:
            if time.monotonic() - complained > _COMPLAINT_SECONDS:
                log.warning("waiting for etcd: %s", error)
                complained = time.monotonic()
            await asyncio.sleep(RETRY_SECONDS / 2)


async def _load_readable(mirror: Mirror, settings: HubSettings) -> None:
    if settings.replace_keys and mirror.etcd.cipher:
        path = settings.audit_log
        with closing(AuditLog(path, mirror)) if path else nullcontext():
            await discard_unreadable(mirror, mirror.etcd.cipher)
    try:
        await mirror.load()
    except UnreadableError as error:
        raise ConfigError(
            f"{error}. If those are lost for good, start one hub with --replace-keys, "
            "which deletes every object that it can't read, jobs included"
        ) from None


def _announce(settings: HubSettings, keys: Keys, address: str) -> None:
    _write_configs(settings, keys, address)
    if "api" in settings.services:
        config = settings.data_dir / "config.yaml"
        log.info("listening on %s; clients use --config %s", address, config)
    else:
        log.info("listening on %s as %s", address, ", ".join(settings.services))


def _write_configs(settings: HubSettings, keys: Keys, address: str) -> None:
    if "api" not in settings.services:
        return
    config = settings.data_dir / "config.yaml"
    ca_pem = "" if settings.plaintext else keys.authority.cert_pem
    hubs = tuple(dict.fromkeys((settings.load_balancer or address, *settings.replicas)))
    if settings.load_balancer:
        gateways = settings.gateways or hubs
        local = ClientConfig((address,), keys.admin_token, ca_pem, settings.plaintext, gateways)
        local.save(config.with_name("local.yaml"))
    ClientConfig(hubs, keys.admin_token, ca_pem, settings.plaintext, settings.gateways).save(config)


def _obstacle(mirror: Mirror) -> str:
    in_touch = mirror.healthy and mirror.etcd.silence < _COMPLAINT_SECONDS
    return "" if in_touch else "out of touch with etcd"


async def _report_health(
    checks: health.aio.HealthServicer, names: set[str], mirror: Mirror
) -> None:
    """Serving while in touch with etcd."""
    statuses = health_pb2.HealthCheckResponse
    told = None
    while True:
        if (healthy := not _obstacle(mirror)) != told:
            for name in ("", *names):
                await checks.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)
            told = healthy
        await asyncio.sleep(0.5)
