"""Runs a hub, three members and another user, and records what each notices of a request."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, cpu_seconds
from benchmarks.hub import Federation, running_hub, say
from benchmarks.stalls import inputs
from benchmarks.stalls.member import SharedMember
from benchmarks.stalls.other_user import OtherUser, other_user
from hyperfed_agent.core.kinds import vcjob
from hyperfed_services.store.leadership import leader_key

_BUSY = 0.5
"""The part of a core above which the hub counts as still at work."""


class Rig:
    def __init__(self, federation: Federation, other: OtherUser) -> None:
        self.federation, self._other = federation, other
        self.figures: list[Figure] = []

    async def until_quiet(self, most_seconds: float = 120) -> None:
        """The other user never stops writing, so this goes by the hub's CPU."""
        pid, end = self.federation.hub.pid, time.monotonic() + most_seconds
        while time.monotonic() < end:
            before = cpu_seconds(pid)
            await asyncio.sleep(0.5)
            if cpu_seconds(pid) - before < _BUSY * 0.5:
                return

    @asynccontextmanager
    async def watching(self, name: str) -> AsyncIterator[None]:
        """Record the other user's delays during the block, and until the hub is quiet again."""
        say(name)
        await self._other.delays()
        before = cpu_seconds(self.federation.hub.pid)
        yield
        await self.until_quiet()
        delays = await self._other.delays()
        note = f"{cpu_seconds(self.federation.hub.pid) - before:.1f} s of the hub's CPU in all"
        of_it = f"the slowest apply alone: {delays.apply:.2f} s"
        self.figures += [
            Figure(f"{name}: slowest get", delays.get, "s", at_most=0.5, note=note),
            Figure(f"{name}: slowest placement", delays.placement, "s", note=of_it),
        ]


async def _note_lost_leases(federation: Federation, lost: list[str]) -> None:
    """etcd deletes a leader's key when its lease runs out."""
    async with federation.hub.store() as etcd:
        entries, revision = await etcd.read(leader_key(""))
        if not entries:
            raise RuntimeError("the hub leads in no role")
        async for changes in etcd.watch(leader_key(""), revision):
            lost += (entry.key for entry in changes if entry.value is None)


async def _losses(federation: Federation, name: str, leases: int) -> list[Figure]:
    fenced = vcjob.TYPE.at(inputs.OTHER, "fenced")
    job = await federation.client.get("vcjob", fenced.name, namespace=fenced.namespace)
    runs = job.status.phase == "Running" and fenced in federation.tally.homes
    stops = federation.tally.created[fenced] - runs
    streams = federation.hub.logged("is gone")
    note = f"{streams} streams, {leases} leases, {stops} stops of the Fence job"
    return [Figure(f"{name}: lost", streams + leases + stops, at_most=0, note=note)]


@asynccontextmanager
async def running_rig(name: str, nodes: int) -> AsyncIterator[Rig]:
    """Each cluster has `nodes`. At the end, the rig's figures include what was lost."""
    with tempfile.TemporaryDirectory(prefix="hyperfed-stalls-") as folder:
        async with running_hub(Path(folder)) as hub, asyncio.TaskGroup() as tasks:
            federation = Federation(hub, tasks, inputs.HEAVY)
            try:
                say(f"{name}: the hub is process {hub.pid}")
                await federation.join(inputs.CLUSTERS, partial(SharedMember, nodes=nodes))
                await federation.apply([inputs.fenced_job(), inputs.oversized_job()])
                await federation.tally.until(lambda: federation.tally.created)
                token = await federation.client.create_token("other", {inputs.OTHER: "submitter"})
                config = Path(folder, "other.yaml")
                replace(federation.config, token=token.secret).save(config)
                leases: list[str] = []
                watch = tasks.create_task(_note_lost_leases(federation, leases))
                async with other_user(config) as other:
                    yield (rig := Rig(federation, other))
                rig.figures += await _losses(federation, name, len(leases))
                watch.cancel()
            finally:
                await federation.close()
