"""Runs each costly request against a fresh hub. `size` multiplies both the input and the fleet."""

import asyncio
import time

from benchmarks.figures import Figure
from benchmarks.stalls import inputs
from benchmarks.stalls.rig import Rig, running_rig
from hyperfed.jsontypes import Json

NODES = 64
_WAITING_SECONDS = 3
_JOBS_AT_ONCE = 500


async def _waiting_gang(rig: Rig, name: str, gang: Json) -> None:
    client = rig.federation.client
    async with rig.watching(name):
        await rig.federation.apply([gang])
        end = time.monotonic() + _WAITING_SECONDS
        while time.monotonic() < end:
            if any(c.cluster for c in (await client.get("hyperjob", "gang")).status.children):
                raise RuntimeError(f"{name} was placed, so it measures nothing")
            await asyncio.sleep(0.2)
        began = time.monotonic()
        await client.delete("hyperjob", "gang")
        took = time.monotonic() - began
    rig.figures.append(Figure(f"{name}: deletion", took, "s", at_most=2))


async def gangs(size: int) -> list[Figure]:
    # An odd number of nodes is what makes the second gang impossible to pack.
    nodes = NODES * size + 1
    async with running_rig(f"Gangs x{size}", nodes) as rig:
        await _waiting_gang(rig, f"Oversized gang x{size}", inputs.oversized_gang(size))
        await _waiting_gang(rig, f"Unpackable gang x{size}", inputs.unpackable_gang(nodes))
    return rig.figures


async def policies(size: int) -> list[Figure]:
    async with running_rig(f"Policies x{size}", NODES) as rig:
        for what, objects in (
            ("waiting jobs", inputs.waiting_jobs(2200 * size, NODES)),
            ("override policies", inputs.override_policies(100 * size)),
            ("propagation policies", inputs.propagation_policies(1000 * size)),
        ):
            async with rig.watching(f"{len(objects):,} {what}"):
                await rig.federation.apply(objects)
    return rig.figures


async def broad_override(size: int) -> list[Figure]:
    async with running_rig(f"Broad override x{size}", NODES) as rig:
        await rig.federation.apply(jobs := inputs.waiting_jobs(2200 * size, NODES))
        await rig.until_quiet()
        async with rig.watching(f"One override of {len(jobs):,} jobs"):
            await rig.federation.apply([inputs.override_for_all()])
    return rig.figures


async def victims(size: int) -> list[Figure]:
    nodes = NODES * size
    async with running_rig(f"Victims x{size}", nodes) as rig:
        federation, low = rig.federation, inputs.low_jobs(nodes)
        tally = federation.tally

        def started(prefix: str) -> int:
            return sum(ref.name.startswith(prefix) for ref in tally.created)

        await federation.apply(inputs.priority_classes())
        for start in range(0, len(low), _JOBS_AT_ONCE):
            await federation.apply(low[start : start + _JOBS_AT_ONCE])
        while started("low") < len(low):
            await asyncio.sleep(0.2)
        await rig.until_quiet()
        async with rig.watching(f"{len(low) // 2:,} victims"):
            await federation.apply([inputs.preemptor(nodes)])
            while not started("high"):
                await asyncio.sleep(0.2)
        evicted = len(low) - sum(ref.name.startswith("low") for ref in tally.homes)
        name = f"{len(low) // 2:,} victims: evicted"
        rig.figures.append(Figure(name, evicted, at_most=len(low) // 2))
    return rig.figures
