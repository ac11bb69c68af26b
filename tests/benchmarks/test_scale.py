"""Runs the scale benchmark at its smallest, so that it keeps up with the hub and the agent."""

import pytest

from benchmarks.scale import objects, trials
from benchmarks.scale.hardware import SORTS, Hardware
from benchmarks.scale.rig import filled
from benchmarks.scale.setup import Setup


@pytest.mark.long
async def test_a_full_fleet_rests_restarts_and_turns_over(tmp_path):
    async with filled(tmp_path, Setup(clusters=2)) as [rig]:
        assert len(rig.tally.created) == 2 * objects.JOBS
        assert (await trials.idle(rig, 1)).writes == 0
        restart = await trials.restart(rig)
        assert (restart.restarted, restart.lost) == (0, 0)
        before = set(rig.tally.homes)
        await trials.turnover(rig)
        assert len(rig.tally.homes.keys() - before) == 2 * objects.JOBS


@pytest.mark.long
async def test_a_fleet_with_hardware_fills_and_takes_every_event(tmp_path):
    async with filled(tmp_path, Hardware(clusters=SORTS)) as [rig]:
        assert [len(member.jobs) for member in rig.members] == [objects.JOBS] * SORTS
        await trials.costs([rig], [trials.Idle(0, 0, 0)], rounds=SORTS)
        assert rig.tally.running == {objects.BUSY: SORTS * objects.JOBS, objects.SPARE: 1}
