"""Keeps the history of when and where each attempt ran. It is only shown, never decided on."""

from collections.abc import Mapping
from dataclasses import replace

from hyperfed_hub.model.records import Child, Placement, Run

RUNS_KEPT = 200


def updated_runs(
    base: Placement, children: Mapping[str, Child], causes: Mapping[str, str], now: float
) -> tuple[Run, ...]:
    """`causes` gives, by a child's name, the reason of the event that may have ended its run."""
    runs = {(run.child, run.attempt): run for run in base.runs}
    before, after = _issued(base.children), _issued(children)
    for key in [key for key in before if key not in after]:
        old = before[key]
        end = children[old.key].end if old.key in children else None
        run = runs.get(key) or Run(*key, old.cluster, old.since)
        cause = causes.get(old.name) or causes.get("", "Withdrawn")
        runs[key] = replace(run, ended=now, outcome=end.phase if end else cause)
    for key in [key for key in after if key not in before]:
        runs[key] = Run(*key, after[key].cluster, now)
    return tuple(runs.values())[-RUNS_KEPT:]


def all_runs(placement: Placement) -> list[Run]:
    """The stored history, plus any current attempts that it lacks because it was full."""
    runs = {(run.child, run.attempt): run for run in placement.runs}
    for key, child in _issued(placement.children).items():
        runs.setdefault(key, Run(*key, child.cluster, child.since))
    return list(runs.values())


def waiting_since(created: float, placement: Placement | None) -> float:
    """When a workload that has no cluster now was created, was resumed or lost its last one."""
    if not placement:
        return created
    ends = (run.ended or 0 for run in placement.runs)
    return max(created, placement.gang.resumed_at or 0, *ends)


def _issued(children: Mapping[str, Child]) -> dict[tuple[str, int], Child]:
    return {(child.name, child.attempt): child for child in children.values() if child.issued}
