"""Fills a fleet with running and waiting jobs, for the scale benchmark to measure."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from benchmarks.hub import Federation, Hub, in_parallel, running_hub, say
from benchmarks.scale import objects
from benchmarks.scale.setup import Setup

_BATCH = 100
_JOBS_AT_ONCE = 250
"""The fleet fills over many cycles, as a real one does."""
_CHURN_SECONDS = 50
"""How often a pod comes or goes in each cluster."""


class Rig(Federation):
    def __init__(self, hub: Hub, tasks: asyncio.TaskGroup, setup: Setup) -> None:
        super().__init__(hub, tasks, objects.PROBES)
        self.setup, self._numbers = setup, itertools.count()

    async def submit(self, jobs: int) -> None:
        async def apply(start: int) -> None:
            numbers = itertools.islice(self._numbers, min(_BATCH, jobs - start))
            await self.apply(map(self.setup.team_job, numbers))

        await in_parallel(2, apply, range(0, jobs, _BATCH))

    async def _until_running(self, jobs: int) -> None:
        await self.tally.until(lambda: self.tally.running[objects.BUSY] >= jobs)

    async def until_full(self) -> None:
        await self._until_running(len(self.members) * objects.JOBS)

    async def fill(self) -> None:
        """Fill the fleet with running jobs, and let as many wait."""
        clusters = self.setup.clusters
        say(f"joining {clusters} clusters; the hub is process {self.hub.pid}")
        await self.join(clusters, self.setup.member)
        if shared := self.setup.shared_objects():
            await self.apply(shared)
        say(f"submitting {2 * clusters * objects.JOBS} workloads")
        for running in range(0, clusters * objects.JOBS, clusters):
            for count in range(0, clusters, _JOBS_AT_ONCE):
                await self.submit(min(clusters - count, _JOBS_AT_ONCE))
                await self._until_running(running + count)
            # A member could bind a job that may go anywhere in the rack that the hub has just
            # chosen for another. So a turn has only one of these sorts, and ends before the next.
            await self._until_running(running + clusters)
        say("the fleet is full")
        await self.submit(clusters * objects.JOBS)
        await self.hub.settle()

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
async def filled(
    folder: Path, *setups: Setup, hub_flags: Sequence[str] = ()
) -> AsyncIterator[list[Rig]]:
    """A hub and a full fleet for each setup. They fill at the same time."""
    async with AsyncExitStack() as stack:
        hubs = []
        for number in range(len(setups)):
            (own := folder / str(number)).mkdir()
            hubs.append(await stack.enter_async_context(running_hub(own, *hub_flags)))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        rigs = [Rig(hub, tasks, setup) for hub, setup in zip(hubs, setups, strict=True)]
        for rig in rigs:
            stack.push_async_callback(rig.close)
        await asyncio.gather(*(tasks.create_task(rig.fill()) for rig in rigs))
        yield rigs
