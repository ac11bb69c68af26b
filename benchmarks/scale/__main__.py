"""Runs `make bench-scale`: one hub at a tenth of the size and at full size, and one large agent."""

import argparse
import gc
import logging
import resource
import sys
import tempfile
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import uvloop

from benchmarks.figures import RESULTS, Figure, report, resident_mib
from benchmarks.hub import say
from benchmarks.scale import objects, trials
from benchmarks.scale.large_agent import agent_memory
from benchmarks.scale.rig import filled

_PARTS = ("tenth", "full", "agent")
_COSTS = {
    "submission": "a submission that runs",
    "waiting_submission": "a submission that waits",
    "status_change": "a status change",
    "useless_nodes": "freed nodes that no waiting job can use",
    "useful_nodes": "freed nodes that start a waiting job",
}


@dataclass
class Measured:
    idle: trials.Idle
    costs: trials.Costs
    hub_mib: float
    etcd_mib: float
    split: float | None = None
    restart: trials.Restart | None = None
    turnovers: tuple[float, ...] = ()


async def _measure(options: argparse.Namespace, *, full: bool) -> Measured:
    clusters = options.clusters if full else options.clusters // 10
    with tempfile.TemporaryDirectory(prefix="hyperfed-scale-") as folder:
        async with filled(Path(folder), clusters) as rig:
            hub = rig.hub
            say(str(idle := await trials.idle(rig, options.idle_seconds)))
            costs = await trials.costs(rig, idle, min(options.rounds, 5 * clusters))
            seen = Measured(idle, costs, resident_mib(hub.pid), resident_mib(hub.etcd.pid))
            if full:
                if clusters * (objects.NODES - objects.BUSY_NODES) * 8 > 2 * trials.SPLIT_GPUS:
                    seen.split = await trials.split(rig, idle)
                say(str(seen))
                say(str(restart := await trials.restart(rig)))
                seen.restart, seen.hub_mib = restart, max(seen.hub_mib, resident_mib(hub.pid))
            for number in range(0 if full else options.turnovers):
                seen.turnovers += (await trials.turnover(rig),)
                say(f"turnover {number + 1}: {seen.turnovers[-1]:.0f} MiB")
            return seen


def _cost_figures(tenth: Measured | None, full: Measured | None) -> list[Figure]:
    figures = []
    for field in fields(trials.Costs):
        name = f"CPU for {_COSTS[field.name]}"
        costs = [getattr(seen.costs, field.name) for seen in (tenth, full) if seen]
        if len(costs) == 2:
            note = f"{costs[1]:.1f} ms over {costs[0]:.1f} ms"
            figures.append(Figure(name, costs[1] / costs[0], "x", at_most=1.5, note=note))
        elif costs:
            figures.append(Figure(name, costs[0], "ms"))
    return figures


def _full_figures(full: Measured) -> list[Figure]:
    assert full.restart
    idle, restart = full.idle, full.restart
    steps = f"serves after {restart.serves:.0f} s, all ready after {restart.all_ready:.0f} s"
    alone = f"{idle.hub_cores:.1%} without etcd"
    figures = [
        Figure("Hub memory", full.hub_mib, "MiB", 4096, note=f"etcd: {full.etcd_mib:.0f} MiB"),
        Figure("Restart, until it places again", restart.places, "s", 60, note=steps),
        Figure("Jobs restarted", restart.restarted, at_most=0),
        Figure("Clusters declared lost", restart.lost, at_most=0),
        Figure("Idle: writes to etcd", idle.writes, at_most=0),
        Figure("Idle: hub and etcd", idle.cores * 100, "% of a core", 10, note=alone),
    ]
    if full.split is not None:
        figures.append(Figure(f"auto split of {trials.SPLIT_GPUS:,} GPUs", full.split, "ms", 100))
    return figures


async def _run(options: argparse.Namespace) -> bool:
    parts = options.only or _PARTS
    tenth = await _measure(options, full=False) if "tenth" in parts else None
    full = await _measure(options, full=True) if "full" in parts else None
    figures = _cost_figures(tenth, full) + (_full_figures(full) if full else [])
    if tenth and len(mib := tenth.turnovers) > 1:
        name = f"Hub memory after turnover {len(mib)}, over the first"
        note = ", ".join(f"{each:.0f}" for each in mib) + " MiB"
        figures.append(Figure(name, mib[-1] / mib[0], "x", 1.1, note=note))
    if "agent" in parts:
        nodes = 5 * options.clusters
        name = f"Agent with {nodes:,} nodes and {10 * nodes:,} pods"
        figures.append(Figure(name, await agent_memory(nodes, 10 * nodes), "MiB", 300))
    sizes = {name: asdict(seen) for name, seen in (("tenth", tenth), ("full", full)) if seen}
    return report(figures, options.output, {"clusters": options.clusters, **sizes})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--clusters", type=int, default=1000, help="the full size")
    parser.add_argument("--only", action="append", choices=_PARTS, help="repeatable")
    parser.add_argument("--turnovers", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=300, help="for each cost")
    parser.add_argument("--idle-seconds", type=float, default=20)
    parser.add_argument("--output", type=Path, default=RESULTS / "scale.json")
    options = parser.parse_args()
    if options.clusters < 10 or options.rounds < 1 or not options.idle_seconds > 0:
        parser.error("it takes at least 10 clusters, one round and some idle time")
    # Each agent has a connection, here and in the hub.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536) if most > 0 else 10240, most))
    logging.basicConfig(level=logging.ERROR)
    # A full collection over all the members would stop every agent at once.
    gc.set_threshold(50_000, 10, 1 << 30)
    sys.exit(not uvloop.run(_run(options)))


main()
