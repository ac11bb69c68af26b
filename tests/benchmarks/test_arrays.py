"""Runs arrays on a real hub and etcd, judged by the members' own records."""

import pytest

from benchmarks.run import arrays


@pytest.mark.long
async def test_each_task_of_a_thousand_succeeds_once_while_hub_and_agents_are_killed():
    once, started = await arrays.under_kills(1000)
    assert (once.value, started.value) == (1000, 1000)
