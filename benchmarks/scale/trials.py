"""Measures a filled fleet: at rest, for each kind of change, over a restart and a turnover."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from benchmarks.figures import cpu_seconds, resident_mib
from benchmarks.hub import in_parallel, say
from benchmarks.scale import objects
from benchmarks.scale.rig import Rig
from hyperfed.resources import WatchEvent
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Ref

SPLIT_GPUS = 16_384
_PLANS = 5


@dataclass(frozen=True, slots=True)
class Idle:
    writes: int
    cores: float
    """Of the hub and its etcd."""
    hub_cores: float


@dataclass(frozen=True, slots=True)
class Costs:
    """Milliseconds of CPU in the hub and its etcd, beyond what they use when idle."""

    submission: float
    waiting_submission: float
    status_change: float
    useless_nodes: float
    useful_nodes: float


@dataclass(frozen=True, slots=True)
class Restart:
    serves: float
    places: float
    all_ready: float
    cpu: float
    restarted: int
    lost: int


def _child(name: str) -> Ref:
    return vcjob.TYPE.at(objects.PROBES, f"{name}-train-0")


def _workload(child: Ref) -> str:
    return child.name.removesuffix("-train-0")


async def idle(rig: Rig, seconds: float) -> Idle:
    hub = rig.hub
    revision, began = await hub.revision(), time.monotonic()
    both, alone = hub.cpu(), cpu_seconds(hub.pid)
    await asyncio.sleep(seconds)
    both, alone, took = hub.cpu() - both, cpu_seconds(hub.pid) - alone, time.monotonic() - began
    return Idle(await hub.revision() - revision, both / took, alone / took)


async def _until_shown(events: AsyncIterator[WatchEvent], name: str, phase: str = "") -> None:
    async for event in events:
        if event.resource.name == name and phase in ("", event.resource.status.phase):
            return


async def costs(rig: Rig, rest: Idle, rounds: int) -> Costs:
    """One after the other, each until it shows in a watch or a member, so none shares a cycle."""
    hub, tally, client = rig.hub, rig.tally, rig.client
    busy = [(member, ref) for member in rig.members for ref in member.jobs]

    async def each(act: Callable[[int], Awaitable[None]]) -> float:
        cpu, began = hub.cpu(), time.monotonic()
        for number in range(rounds):
            await act(number)
        await hub.settle(1.1)
        used = hub.cpu() - cpu - rest.cores * (time.monotonic() - began)
        say(f"{act.__name__}: {used / rounds * 1000:.1f} ms")
        return used / rounds * 1000

    async def submit(number: int) -> None:
        await client.apply(objects.probe_job(f"probe-{number}"))
        await _until_shown(events, f"probe-{number}", "Running")

    async def submit_to_wait(number: int) -> None:
        await client.apply(objects.probe_job(f"late-{number}", objects.BUSY))
        await _until_shown(events, f"late-{number}")

    async def change_status(number: int) -> None:
        child = _child(f"probe-{number}")
        tally.homes[child].turn_pod(child)
        await _until_shown(events, f"probe-{number}")

    async def free_useless_nodes(number: int) -> None:
        child = _child(f"probe-{number}")
        tally.homes[child].finish(child)
        await _until_shown(events, f"probe-{number}", "Completed")

    async def free_useful_nodes(number: int) -> None:
        member, child = busy[number * len(busy) // rounds]
        member.finish(child)
        await rig.until_full()

    async with aclosing(client.watch("hyperjob")) as events:
        # The first of its kind pays for what is only built once.
        await submit(rounds)
        acts = submit, submit_to_wait, change_status, free_useless_nodes, free_useful_nodes
        return Costs(*[await each(act) for act in acts])


async def split(rig: Rig, rest: Idle) -> float:
    """Milliseconds of the hub's CPU for a whole call of `plan`."""
    cpu, began = cpu_seconds(rig.hub.pid), time.monotonic()
    for _ in range(_PLANS):
        [plan] = await rig.client.plan(objects.split_job(SPLIT_GPUS))
        if not plan.children:
            raise RuntimeError(f"the split found no room: {plan}")
    used = cpu_seconds(rig.hub.pid) - cpu - rest.hub_cores * (time.monotonic() - began)
    return used / _PLANS * 1000


async def restart(rig: Rig) -> Restart:
    """SIGKILL for the hub and its etcd, while pods come and go."""
    hub, tally = rig.hub, rig.tally
    placed = {ref: member for ref, member in tally.homes.items() if member.jobs[ref].pods}
    async with rig.churning():
        hub.kill()
        began = time.monotonic()
        await hub.start()
        serves = time.monotonic() - began
        await rig.client.apply(objects.probe_job("after"))
        await tally.until(lambda: _child("after") in tally.created)
        places = time.monotonic() - began
        await rig.until_ready()
        all_ready, cpu = time.monotonic() - began, hub.cpu()
    await hub.settle()
    restarted = tally.interrupted + sum(count - 1 for count in tally.created.values())
    lost = set[str]()

    async def look_for_loss(child: Ref) -> None:
        job = await rig.client.get("hyperjob", _workload(child), namespace=child.namespace)
        reasons = {event["reason"] for event in job.to_dict()["status"].get("events", ())}
        if reasons & {"Stranded", "FailedOver", "Fenced"} or job.status.phase != "Running":
            lost.add(placed[child].name)

    await in_parallel(4, look_for_loss, {home: ref for ref, home in placed.items()}.values())
    return Restart(serves, places, all_ready, cpu, restarted, len(lost))


async def turnover(rig: Rig) -> float:
    """Every running job ends and is deleted, and as many are submitted. Returns the hub's MiB."""
    tally = rig.tally
    ending = dict(tally.homes)

    async def end(child: Ref) -> None:
        if ending[child].jobs[child].pods:
            ending[child].finish(child)
        await rig.client.delete("hyperjob", _workload(child), namespace=child.namespace)

    await in_parallel(32, end, ending)
    await rig.submit(len(rig.members) * objects.JOBS)
    await tally.until(lambda: ending.keys().isdisjoint(tally.homes))
    await rig.until_full()
    await rig.hub.settle(1.1)
    return resident_mib(rig.hub.pid)
