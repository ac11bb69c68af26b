"""Runs the stalls benchmark at a small size, so that it keeps up with the hub and the agent."""

import pytest

from benchmarks.stalls import cases, preemption


def test_the_decision_evicts_half_of_the_jobs():
    assert preemption.decision(2).name == "CPU to decide on 24 victims"


@pytest.mark.long
async def test_a_preemption_runs_beside_another_user(monkeypatch):
    monkeypatch.setattr(cases, "NODES", 2)
    figures = {figure.name: figure.value for figure in await cases.victims(1)}
    assert figures["24 victims: evicted"] == 24
    assert figures["24 victims: slowest get"] > 0
