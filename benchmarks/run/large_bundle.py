"""Measures what the largest bundle costs a hub and an agent, from its upload into two pods.

All are real processes, in a sandbox. An agent sends a heartbeat only every 5 s, so the benchmark
times what would delay one: how long the event loops of agent and hub take to answer small calls.
"""

import asyncio
import hashlib
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.figures import Figure, resident_mib
from hyperfed import AsyncClient, Client, marks
from hyperfed.bundles.limits import MAX_CONTENT_BYTES, MIB
from hyperfed.bundles.packing import pack
from hyperfed.fleet import Fleet
from hyperfed.jsontypes import Json
from hyperfed_sandbox import Sandbox
from hyperfed_services.runtime.processes import free_port

_PODS = 2
_PAUSE_SECONDS = 0.02
_PATIENCE_SECONDS = 300
_FLEET = {"clusters": [{"name": "west", "nodes": [{"count": _PODS, "resources": {"cpu": "8"}}]}]}


class _Rig(Sandbox):
    """Its agent serves health checks."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.health = f"127.0.0.1:{free_port()}"

    def _register(self, fleet: Fleet, address: str) -> list[tuple[str, list[str | Path]]]:
        agents = super()._register(fleet, address)
        return [(part, [*words, "--health-listen", self.health]) for part, words in agents]


@dataclass
class _Watch:
    """The most memory that a process has added, and its slowest answer."""

    pid: int
    call: Callable[[], Awaitable[object]]
    added: float = 0.0
    slowest: float = 0.0

    async def run(self, work: asyncio.Future[int]) -> None:
        before = resident_mib(self.pid)
        while not work.done():
            began = time.perf_counter()
            await self.call()
            self.slowest = max(self.slowest, time.perf_counter() - began)
            self.added = max(self.added, resident_mib(self.pid) - before)
            await asyncio.sleep(_PAUSE_SECONDS)

    def figures(self, name: str) -> list[Figure]:
        return [
            Figure(f"{name}'s memory added", self.added, "MiB", at_most=50),
            Figure(f"{name}'s slowest answer", self.slowest * 1000, "ms", at_most=500),
        ]


def _job(name: str, digest: str) -> Json:
    container = {"name": "main", "image": "any", "command": ["sha256sum", "data"]}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name, "annotations": {marks.WORKDIR: digest}},
        "spec": {"tasks": [{"name": "worker", "replicas": _PODS, "template": template}]},
    }


def _run(box: Sandbox, name: str, size: int) -> int:
    """Run a job on a folder of random bytes. Returns how many of its pods found those bytes."""
    chance, content = random.Random(size), hashlib.sha256()
    with TemporaryDirectory() as folder, Client(box.config) as hub:
        with Path(folder, "data").open("wb") as file:
            for _ in range(size // MIB):
                content.update(block := chance.randbytes(MIB))
                file.write(block)
        with pack(folder) as bundle:
            hub.upload_bundle(bundle)
        [job] = hub.apply(_job(name, bundle.digest))
        hub.wait(job, timeout=_PATIENCE_SECONDS)
        return sum(line.text.startswith(content.hexdigest()) for line in hub.logs(job))


async def measure(size: int = MAX_CONTENT_BYTES) -> list[Figure]:
    with TemporaryDirectory() as folder, _Rig(Path(folder, "sandbox")) as box:
        box.up(Fleet.model_validate(_FLEET), run_commands=True)
        # A first job loads what any job with a workdir needs.
        await asyncio.to_thread(_run, box, "first", MIB)
        async with AsyncClient(box.config) as client, aiohttp.ClientSession() as session:

            async def health() -> None:
                async with session.get(f"http://{box.health}/healthz") as response:
                    response.raise_for_status()

            hub = _Watch(box.pid("hub") or 0, lambda: client.get("cluster", "west"))
            agent = _Watch(box.pid("agent/west") or 0, health)
            await asyncio.gather(hub.call(), agent.call())
            work = asyncio.ensure_future(asyncio.to_thread(_run, box, "large", size))
            right, *_ = await asyncio.gather(work, hub.run(work), agent.run(work))
    name = f"bundle of {size // MIB} MiB"
    return [
        Figure(f"{name}: pods with the right bytes", right, at_least=_PODS),
        *hub.figures(f"{name}: hub"),
        *agent.figures(f"{name}: agent"),
    ]
