"""Volcano may ignore a job that takes the name of one that was deleted before its pods."""

import pytest

from tests.agent.objects import CREATE, REMOVE, Work


@pytest.mark.parametrize(("outlived", "wait"), [(0, 1), (30, 31), (1000, 181)])
def test_the_next_attempt_waits_until_volcanos_last_retry_is_over(bench, outlived, wait):
    first, second = Work(), Work(attempt=2)
    bench.orders(first.order(CREATE))
    pod = bench.pod(first, 0)
    bench.delete(first.ref)
    bench.orders(first.order(REMOVE), second.order(CREATE))
    bench.advance(outlived)
    bench.delete(pod)
    bench.advance(wait - 0.1)
    assert (bench.hub.presence(first), bench.hub.presence(second)) == ("GONE", "DELAYED")
    bench.advance(0.2)
    assert bench.hub.presence(second) == "PRESENT"
