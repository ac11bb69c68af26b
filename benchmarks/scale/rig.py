"""Fills a fleet with running and waiting jobs, for the scale benchmark to measure."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.hub import Federation, Hub, in_parallel, running_hub, say
from benchmarks.members import POOL, Member, Tally
from benchmarks.scale import objects
from hyperfed.jsontypes import Json
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.model import Pod

_BATCH = 100
_CLUSTERS_AT_ONCE = 5
"""The fleet fills over many cycles, as a real one does."""
_CHURN_SECONDS = 50
"""How often a pod comes or goes in each cluster."""


class _PooledMember(Member):
    """Each pod takes a whole node of the pool that it selects."""

    def __init__(self, name: str, tally: Tally) -> None:
        nodes = [
            readers.read_node(objects.node(f"{name}-node-{n}", n)) for n in range(objects.NODES)
        ]
        super().__init__(name, tally, nodes, (*objects.TEAMS, objects.PROBES))
        self._free: dict[str, list[str]] = {objects.BUSY: [], objects.SPARE: []}
        for node in nodes:
            self._free[node.labels[POOL]].append(node.name)

    def _bind(self, spec: Json) -> str | None:
        free = self._free[spec["nodeSelector"][POOL]]
        return free.pop() if free else None

    def _release(self, pod: Pod, pool: str) -> None:
        self._free[pool].append(pod.node)


class Rig(Federation):
    def __init__(self, hub: Hub, tasks: asyncio.TaskGroup) -> None:
        super().__init__(hub, tasks, objects.PROBES)
        self._numbers = itertools.count()

    async def submit(self, jobs: int) -> None:
        async def apply(start: int) -> None:
            numbers = itertools.islice(self._numbers, min(_BATCH, jobs - start))
            await self.apply(map(objects.team_job, numbers))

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
            await rig.join(clusters, _PooledMember)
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
