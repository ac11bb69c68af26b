"""A hub process with its own etcd, and a fleet of members in this process."""

import asyncio
import itertools
import random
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
from benchmarks.scale import objects
from benchmarks.scale.member import Member, Tally
from hyperfed import AsyncClient
from hyperfed.config import ClientConfig
from hyperfed.transport import JoinToken, bearer, open_channel
from hyperfed.v1.api_pb2 import ApplyRequest
from hyperfed.v1.api_pb2_grpc import ApiServiceStub
from hyperfed.v1.gateway_pb2 import JoinRequest
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_services.server.processes import Process, free_port, spawn
from hyperfed_services.store.etcd import Etcd, EtcdSettings

T = TypeVar("T")
PATIENCE = 600
_BATCH = 100
_CLUSTERS_AT_ONCE = 5
"""The fleet fills over many cycles, as a real one does."""
_CHURN_SECONDS = 50
"""How often a pod comes or goes in each cluster."""


def say(text: str) -> None:
    print(f"{time.strftime('%T')} {text}", file=sys.stderr, flush=True)


async def in_parallel(width: int, act: Callable[[T], Awaitable[object]], all_: Iterable[T]) -> None:
    items = iter(all_)

    async def work() -> None:
        for item in items:
            await act(item)

    await asyncio.gather(*(work() for _ in range(width)))


class Hub:
    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder / "hub", folder / "hub.log"
        self.address = f"127.0.0.1:{free_port()}"
        self.config_path = self._folder / "config.yaml"
        self._process: Process | None = None

    async def start(self) -> None:
        self._log.write_text("")
        flags: list[str | Path] = ["--data-dir", self._folder, "--listen", self.address]
        self._process = spawn([sys.executable, "-m", "hyperfed_cli", "hub", *flags], log=self._log)
        while "listening on" not in self._log.read_text():
            if self._process.poll() is not None:
                raise RuntimeError(f"the hub ended: {self._log.read_text()}")
            await asyncio.sleep(0.1)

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
        """With its etcd's."""
        return cpu_seconds(self.pid, self.etcd.pid)

    async def revision(self) -> int:
        flags = dict(word.partition("=")[::2] for word in self.etcd.cmdline())
        tls = (self._folder / "etcd/pki" / name for name in ("ca.crt", "client.crt", "client.key"))
        etcd = Etcd(EtcdSettings((flags["--listen-client-urls"],), *tls))
        try:
            return await etcd.revision()
        finally:
            await etcd.close()

    async def settle(self, seconds: float = 2) -> None:
        """Wait until it has stopped writing."""
        last = None
        while last != (last := await self.revision()):
            await asyncio.sleep(seconds)


@asynccontextmanager
async def running_hub(folder: Path) -> AsyncIterator[Hub]:
    hub = Hub(folder)
    try:
        await hub.start()
        yield hub
    finally:
        hub.kill()


class Rig:
    def __init__(self, hub: Hub, tasks: asyncio.TaskGroup) -> None:
        self.hub, self.tally = hub, Tally()
        self.members: list[Member] = []
        self._config = config = ClientConfig.load(hub.config_path)
        self.client = AsyncClient(config, namespace=objects.PROBES, timeout=PATIENCE)
        self._channel = open_channel(hub.address, config.ca_pem)
        self._tasks, self._agents = tasks, list[asyncio.Task[None]]()
        self._numbers = itertools.count()

    async def close(self) -> None:
        for agent in self._agents:
            agent.cancel()
        await self.client.close()
        await self._channel.close()

    async def join(self, clusters: int) -> None:
        gateway = GatewayServiceStub(self._channel)

        async def join(name: str) -> None:
            secret = JoinToken.decode((await self.client.create_join_token(name)).token).secret
            joined = await gateway.Join(JoinRequest(secret=secret, nonce=secrets.token_hex()))
            self.members.append(member := Member(name, self.tally))
            serving = member.serve(self.hub.address, joined.credential, self._config.ca_pem)
            self._agents.append(self._tasks.create_task(serving))

        await in_parallel(4, join, (f"cluster-{n}" for n in range(clusters)))
        await self.until_ready()

    async def until_ready(self) -> None:
        while not all(member.core.in_touch for member in self.members):
            await asyncio.sleep(0.2)
        while any(c.status.phase != "Ready" for c in await self.client.list("cluster")):
            await asyncio.sleep(1)

    async def submit(self, jobs: int) -> None:
        """In bulk, and past the SDK, whose checks would only slow the benchmark's own process."""
        api, metadata = ApiServiceStub(self._channel), bearer(self._config.token)

        async def apply(start: int) -> None:
            numbers = itertools.islice(self._numbers, min(_BATCH, jobs - start))
            request = ApplyRequest(objects=[orjson.dumps(objects.team_job(n)) for n in numbers])
            try:
                await api.Apply(request, metadata=metadata, timeout=PATIENCE)
            except grpc.aio.AioRpcError as error:
                say(f"trying again, as the SDK would: {error.details()}")
                await api.Apply(request, metadata=metadata, timeout=PATIENCE)

        await in_parallel(2, apply, range(0, jobs, _BATCH))

    async def until_full(self, clusters: int | None = None) -> None:
        jobs = (len(self.members) if clusters is None else clusters) * objects.JOBS
        await self.tally.until(lambda: self.tally.running[objects.BUSY] >= jobs)

    @asynccontextmanager
    async def churning(self) -> AsyncIterator[None]:
        async def churn() -> None:
            chance = random.Random(0)
            while True:
                member = chance.choice(self.members)
                member.turn_pod(next(iter(member.jobs)))
                await asyncio.sleep(_CHURN_SECONDS / len(self.members))

        task = self._tasks.create_task(churn())
        try:
            yield
        finally:
            task.cancel()


@asynccontextmanager
async def filled(folder: Path, clusters: int) -> AsyncIterator[Rig]:
    """A fleet that is full of running jobs, with as many waiting."""
    async with running_hub(folder) as hub, asyncio.TaskGroup() as tasks:
        rig = Rig(hub, tasks)
        try:
            say(f"joining {clusters} clusters; the hub is process {hub.pid}")
            await rig.join(clusters)
            say(f"submitting {2 * clusters * objects.JOBS} workloads")
            for count in range(0, clusters, _CLUSTERS_AT_ONCE):
                await rig.submit(min(clusters - count, _CLUSTERS_AT_ONCE) * objects.JOBS)
                await rig.until_full(count)
            await rig.until_full()
            say("the fleet is full")
            await rig.submit(clusters * objects.JOBS)
            await hub.settle()
            yield rig
        finally:
            await rig.close()
