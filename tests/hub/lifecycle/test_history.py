"""Tests the record of when and where each attempt ran."""

from dataclasses import replace

from hyperfed_hub.model import history
from tests.hub import builders as b
from tests.hub.world import World


def test_a_recycled_gang_keeps_both_attempts_across_a_restart():
    world = World(b.gang(), a=1, b=1)
    start = world.now
    world.crash("job-g-0")
    world.wait(600)
    world.restart()
    world.wait(30)
    world.finish()
    recorded = world.placement().runs
    assert {run.cluster for run in recorded} == {"a", "b"}
    told = [(r.child, r.attempt, r.began - start, r.ended - start, r.outcome) for r in recorded]
    assert sorted(told) == [
        (child, *attempt)
        for child in ("job-g-0", "job-g-1")
        for attempt in ((1, 0, 600, "Recycled"), (2, 600, 630, "Completed"))
    ]


def test_the_record_is_bounded_and_present_attempts_are_shown_anyway(monkeypatch):
    monkeypatch.setattr(history, "RUNS_KEPT", 1)
    placement = World(b.gang(), a=1, b=1).placement()
    assert len(placement.runs) == 1
    for known in (placement, replace(placement, runs=())):
        shown = sorted((run.child, run.ended) for run in history.all_runs(known))
        assert shown == [("job-g-0", None), ("job-g-1", None)]
