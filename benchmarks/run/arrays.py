"""Measures what a large array costs a hub, and counts an array's successes under kills.

The hub and its etcd are real processes. The members are models under the real agent's core, and
keep their own record of what has run.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure, resident_mib
from benchmarks.hub import Federation, running_hub
from benchmarks.members import Member, Tally
from benchmarks.scale import objects
from hyperfed.arrays.tasks import ANNOTATION, INDEX_VARIABLE
from hyperfed.jsontypes import Json
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.model import Pod, Ref

_CLUSTERS, _NODES = 4, 25
_SECONDS = 0.1, 0.6
"""How long a task runs under kills, at least and at most."""
_KILLS = 3


class _Member(Member):
    """Each pod takes a node. With `chance`, a job succeeds by itself after a moment."""

    def __init__(self, name: str, tally: Tally, chance: random.Random | None) -> None:
        self._free = [f"{name}-{n}" for n in range(_NODES)]
        nodes = [readers.read_node(objects.node(node, 0)) for node in self._free]
        super().__init__(name, tally, nodes, objects.NAMESPACES)
        self.started, self.succeeded = Counter[str](), Counter[str]()
        self.killed, self._chance = asyncio.Event(), chance

    def _bind(self, spec: Json) -> str | None:
        return self._free.pop() if self._free else None

    def _release(self, pod: Pod, pool: str) -> None:
        self._free.append(pod.node)

    def _create(self, ref: Ref, body: Json) -> Json:
        job = super()._create(ref, body)
        variables = job["spec"]["tasks"][0]["template"]["spec"]["containers"][0]["env"]
        index = next((each["value"] for each in variables if each["name"] == INDEX_VARIABLE), "")
        self.started[index] += 1
        if self._chance:
            seconds = self._chance.uniform(*_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self._succeed, ref, index)
        return job

    def _succeed(self, ref: Ref, index: str) -> None:
        if ref in self.jobs and self.jobs[ref].pods:
            self.finish(ref)
            self.succeeded[index] += 1

    async def serve(self, hub: str, credential: str, ca_pem: str) -> None:
        while True:
            async with asyncio.TaskGroup() as tasks:
                agent = tasks.create_task(super().serve(hub, credential, ca_pem))
                await self.killed.wait()
                agent.cancel()
            await asyncio.sleep(_SECONDS[1])
            self.killed.clear()
            self.restart_agent()


def _array(indexes: str) -> Json:
    job = objects.probe_job("sweep", objects.BUSY)
    job["spec"]["replicatedJobs"][0]["templateSpec"]["tasks"][0]["replicas"] = 1
    job["metadata"]["annotations"] = {ANNOTATION: indexes}
    return job


@asynccontextmanager
async def _fleet(chance: random.Random | None) -> AsyncIterator[tuple[Federation, list[_Member]]]:
    members: list[_Member] = []

    def make(name: str, tally: Tally) -> Member:
        members.append(_Member(name, tally, chance))
        return members[-1]

    with TemporaryDirectory() as folder:
        async with running_hub(Path(folder)) as hub, asyncio.TaskGroup() as tasks:
            federation = Federation(hub, tasks, objects.PROBES)
            try:
                await federation.join(_CLUSTERS, make)
                yield federation, members
            finally:
                await federation.close()


async def accepting(tasks: int = 100_000) -> list[Figure]:
    """Apply an array to a free fleet, whose jobs never end."""
    async with _fleet(None) as (federation, _):
        hub, tally, room = federation.hub, federation.tally, _CLUSTERS * _NODES
        # A first job loads what any job needs.
        [first] = await federation.client.apply(objects.probe_job("first", objects.BUSY))
        await federation.client.wait(first, condition="Running")
        await federation.client.delete(first)
        await tally.until(lambda: not tally.homes)
        before, began = resident_mib(hub.pid), time.perf_counter()
        await federation.client.apply(_array(f"0-{tasks - 1}"))
        accepted = time.perf_counter() - began
        await tally.until(lambda: len(tally.homes) == room)
        full = time.perf_counter() - began
        await hub.settle(1)
        after, name = resident_mib(hub.pid), f"array of {tasks:,}"
        return [
            Figure(f"{name}: accepted", accepted * 1000, "ms", at_most=1000),
            Figure(f"{name}: {room} tasks running", full, "s"),
            Figure(f"{name}: hub's memory before", before, "MiB"),
            Figure(f"{name}: hub's memory added", after - before, "MiB", at_most=50),
        ]


async def under_kills(tasks: int = 1000) -> list[Figure]:
    """Kill the hub with its etcd a few times, and an agent between each two of those."""
    chance = random.Random(0)
    async with _fleet(chance) as (federation, members):
        hub, tally = federation.hub, federation.tally
        [array] = await federation.client.apply(_array(f"0-{tasks - 1}"))
        for turn in range(1, 2 * _KILLS + 2):
            due = tasks * turn // (2 * _KILLS + 2)
            await tally.until(lambda due=due: len(tally.created) >= due)  # type: ignore[misc]
            if turn % 2:
                chance.choice(members).killed.set()
            else:
                hub.kill()
                await hub.start()
        await federation.client.wait(array)
        started = sum((member.started for member in members), Counter[str]())
        succeeded = sum((member.succeeded for member in members), Counter[str]())
        once = sum(succeeded[str(index)] == 1 for index in range(tasks))
        name, note = f"array of {tasks:,} under kills", f"{_KILLS} of hubs, {_KILLS + 1} of agents"
        return [
            Figure(f"{name}: succeeded exactly once", once, at_least=tasks, note=note),
            Figure(f"{name}: started", started.total(), at_most=tasks),
        ]


async def measure() -> list[Figure]:
    return [*await accepting(), *await under_kills()]
