"""Runs a hub process with its own etcd, and joins model members in this process to it."""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import grpc
import orjson
import psutil

from benchmarks.figures import cpu_seconds
from benchmarks.members import Member, Tally
from hyperfed import AsyncClient
from hyperfed.config import ClientConfig
from hyperfed.jsontypes import Json
from hyperfed.transport import JoinToken, bearer, open_channel
from hyperfed.v1.api_pb2 import ApplyRequest
from hyperfed.v1.api_pb2_grpc import ApiServiceStub
from hyperfed.v1.gateway_pb2 import JoinRequest
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_services.runtime.processes import Process, free_port, spawn
from hyperfed_services.store.etcd import Etcd, EtcdSettings

T = TypeVar("T")
PATIENCE = 600


def say(text: str) -> None:
    print(f"{time.strftime('%T')} {text}", file=sys.stderr, flush=True)


async def in_parallel(width: int, act: Callable[[T], Awaitable[object]], all_: Iterable[T]) -> None:
    items = iter(all_)

    async def work() -> None:
        for item in items:
            await act(item)

    await asyncio.gather(*(work() for _ in range(width)))


class Hub:
    def __init__(self, folder: Path, *flags: str) -> None:
        self._folder, self._log, self._flags = folder / "hub", folder / "hub.log", flags
        self.address = f"127.0.0.1:{free_port()}"
        self.config_path = self._folder / "config.yaml"
        self._process: Process | None = None

    async def start(self) -> None:
        self._log.write_text("")
        flags: list[str | Path] = ["--data-dir", self._folder, "--listen", self.address]
        flags += self._flags
        self._process = spawn([sys.executable, "-m", "hyperfed_cli", "hub", *flags], log=self._log)
        while "listening on" not in self._log.read_text():
            if self._process.poll() is not None:
                raise RuntimeError(f"the hub ended: {self._log.read_text()}")
            await asyncio.sleep(0.1)

    def logged(self, text: str) -> int:
        return self._log.read_text().count(text)

    def kill(self) -> None:
        """Its etcd dies with it."""
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def etcd(self) -> psutil.Process:
        return next(p for p in psutil.Process(self.pid).children() if p.name() == "etcd")

    def cpu(self) -> float:
        """The CPU seconds of the hub and its etcd."""
        return cpu_seconds(self.pid, self.etcd.pid)

    @asynccontextmanager
    async def store(self) -> AsyncIterator[Etcd]:
        flags = dict(word.partition("=")[::2] for word in self.etcd.cmdline())
        tls = (self._folder / "etcd/pki" / name for name in ("ca.crt", "client.crt", "client.key"))
        etcd = Etcd(EtcdSettings((flags["--listen-client-urls"],), *tls))
        try:
            yield etcd
        finally:
            await etcd.close()

    async def revision(self) -> int:
        async with self.store() as etcd:
            return await etcd.revision()

    async def settle(self, seconds: float = 2) -> None:
        """Wait until it has stopped writing."""
        last = None
        while last != (last := await self.revision()):
            await asyncio.sleep(seconds)


@asynccontextmanager
async def running_hub(folder: Path, *flags: str) -> AsyncIterator[Hub]:
    hub = Hub(folder, *flags)
    try:
        await hub.start()
        yield hub
    finally:
        hub.kill()


class Federation:
    def __init__(self, hub: Hub, tasks: asyncio.TaskGroup, namespace: str) -> None:
        self.hub, self.tally = hub, Tally()
        self.members: list[Member] = []
        self.config = config = ClientConfig.load(hub.config_path)
        self.client = AsyncClient(config, namespace=namespace, timeout=PATIENCE)
        self._channel = open_channel(hub.address, config.ca_pem)
        self._tasks, self._agents = tasks, list[asyncio.Task[None]]()

    async def close(self) -> None:
        for agent in self._agents:
            agent.cancel()
        await self.client.close()
        await self._channel.close()

    async def join(self, clusters: int, make: Callable[[str, Tally], Member]) -> None:
        gateway = GatewayServiceStub(self._channel)

        async def join(name: str) -> None:
            secret = JoinToken.decode((await self.client.create_join_token(name)).token).secret
            joined = await gateway.Join(JoinRequest(secret=secret, nonce=secrets.token_hex()))
            self.members.append(member := make(name, self.tally))
            serving = member.serve(self.hub.address, joined.credential, self.config.ca_pem)
            self._agents.append(self._tasks.create_task(serving))

        await in_parallel(4, join, (f"cluster-{n}" for n in range(clusters)))
        await self.until_ready()

    async def until_ready(self) -> None:
        while not all(member.core.in_touch for member in self.members):
            await asyncio.sleep(0.2)
        while any(c.status.phase != "Ready" for c in await self.client.list("cluster")):
            await asyncio.sleep(1)

    async def apply(self, objects: Iterable[Json]) -> None:
        """Bypasses the SDK, whose checks would only slow the benchmark's own process."""
        api, metadata = ApiServiceStub(self._channel), bearer(self.config.token)
        request = ApplyRequest(objects=[orjson.dumps(obj) for obj in objects])
        try:
            await api.Apply(request, metadata=metadata, timeout=PATIENCE)
        except grpc.aio.AioRpcError as error:
            say(f"trying again, as the SDK would: {error.details()}")
            await api.Apply(request, metadata=metadata, timeout=PATIENCE)
