"""Measures direct writes (the floor) and then the hub on the same members, and compares them."""

import argparse
import asyncio
import dataclasses
import math
import signal
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Literal

from benchmarks.figures import RESULTS, Figure, percentile, report, resident_mib
from benchmarks.speed.rig import CLUSTERS, Rig
from benchmarks.speed.routes import Ceiling, Direct, Federated
from benchmarks.speed.trials import Burst, Results, gpus_needed, measure
from hyperfed import AsyncClient, HyperfedError
from hyperfed.kube import KubeClient

_ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


async def _along(rig: Rig, jobs: int, way: Literal["floor", "hub", "ceiling"]) -> Results:
    async with AsyncExitStack() as stack:
        members = {
            name: await stack.enter_async_context(await KubeClient.open(rig.kubeconfig(name)))
            for name in CLUSTERS
        }
        route = Direct(members)
        if way == "floor":
            # A controller would make it, and without it no pod passes admission.
            for member in members.values():
                await member.create(_ACCOUNTS, {"metadata": {"name": "default"}})
            results = await measure(route, jobs, rig.pids())
            await route.clear()
            return results
        if way == "ceiling":
            child = await route.any_child()
            await route.clear()
            return await measure(Ceiling(members, child), jobs, rig.pids())
        admin = await stack.enter_async_context(AsyncClient(rig.config))
        token = await admin.create_token("bench", {"default": "submitter"})
        config = dataclasses.replace(admin.config, token=token.secret)
        hub = await stack.enter_async_context(AsyncClient(config))
        return await measure(Federated(members, hub), jobs, rig.pids())


def _latency(name: str, ours: list[float], floor: list[float], at_most: float) -> Figure:
    def spread(waits: list[float]) -> str:
        return f"{percentile(waits, 50):.1f} / {percentile(waits, 99):.1f} ms"

    ratio = percentile(ours, 50) / percentile(floor, 50)
    note = f"p50 / p99: {spread(ours)}, floor {spread(floor)}"
    return Figure(f"{name}, p50", ratio, "x floor", at_most=at_most, note=note)


def _rate(name: str, ours: Burst, floor: Burst, at_least: float | None = None) -> Figure:
    note = f"{ours.rate:.0f} /s, floor {floor.rate:.0f} /s"
    return Figure(name, 100 * ours.rate / floor.rate, "% of floor", at_least=at_least, note=note)


def figures(ours: Results, floor: Results, memory: float) -> list[Figure]:
    spent, server = ours.submissions.cpu_ms, floor.submissions.cpu_ms["member"]
    cpu = spent["hub"] + spent["etcd"]
    shares = f"hub {spent['hub']:.2f} ms, etcd {spent['etcd']:.2f} ms, API server {server:.2f} ms"
    return [
        _latency("Submit to member", ours.submit_ms, floor.submit_ms, 4),
        _latency("Member status to a client's watch", ours.status_ms, floor.status_ms, 3),
        _rate("Burst of submissions", ours.submissions, floor.submissions, 40),
        _rate("Burst of status changes", ours.status_changes, floor.status_changes, 50),
        Figure("Hub and etcd: CPU per submission", cpu / server, "x API server", 1, note=shares),
        Figure("Hub and etcd: memory after the bursts", memory, "MiB", at_most=300),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--jobs", type=int, default=500, help="in each burst")
    parser.add_argument("--crds", type=Path, help="a folder of CRDs to use instead of ours")
    parser.add_argument("--json", type=Path, default=RESULTS / "speed.json")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it clears up.
    if options.jobs < 30:
        parser.error("--jobs must be at least 30, or the CPU clock is too coarse")
    nodes = math.ceil(gpus_needed(options.jobs) / 8)
    # Beside the results, since a temporary folder may be in memory, where fsync is free.
    options.json.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(dir=options.json.parent)
    with scratch as folder, Rig(Path(folder), nodes) as rig:
        print("Measuring the floor, with no hub or agent running", file=sys.stderr)
        rig.start_members(options.crds)
        floor = asyncio.run(_along(rig, options.jobs, "floor"))
        print("Measuring hyperfed", file=sys.stderr)
        rig.start_hub()
        ours = asyncio.run(_along(rig, options.jobs, "hub"))
        memory = resident_mib(*rig.pids()["hub"], *rig.pids()["etcd"])
        print("Measuring its children alone, with no hub or agent running", file=sys.stderr)
        rig.stop_hub()
        ceiling = asyncio.run(_along(rig, options.jobs, "ceiling"))
    crds = "given" if options.crds else "the sandbox's"
    details = {"jobs": options.jobs, "crds": crds, "floor": floor, "hyperfed": ours}
    bounds = [
        _rate("The children alone: submissions", ceiling.submissions, floor.submissions),
        _rate("The children alone: status changes", ceiling.status_changes, floor.status_changes),
    ]
    report(figures(ours, floor, memory) + bounds, options.json, details | {"ceiling": ceiling})


if __name__ == "__main__":
    try:
        main()
    except HyperfedError as error:
        sys.exit(f"error: {error}")
