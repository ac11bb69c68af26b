"""Pages share the controller's answers about GPUs, and keep the last while it gives none."""

import asyncio

import orjson

from hyperfed.errors import UnavailableError
from hyperfed.v1.leader_pb2 import CountGpusResponse
from hyperfed_services.dashboard.hardware import Answer, Hardware


def count(cluster, free, gang):
    own = {"type": "H100", "cluster": cluster, "resource": "nvidia.com/gpu", "total": 16}
    own |= {"free": free, "used": 16 - free, "unhealthy": 0, "autoscalable": 0}
    return orjson.dumps(own | {"largestGang": {"nodes": gang // 8, "gpus": gang}})


class Controller:
    """It is also the clock, and each answer takes `seconds`."""

    def __init__(self, seconds=0):
        self.time, self.seconds, self.calls, self.leads = 0, seconds, 0, True

    def monotonic(self):
        return self.time

    now = monotonic

    async def call(self, *_):
        self.calls, self.time = self.calls + 1, self.time + self.seconds
        await asyncio.sleep(0)
        if not self.leads:
            raise UnavailableError("no controller leads at the moment")
        return CountGpusResponse(response={"items": [count("a", 8.1, 0), count("b", 8.2, 8)]})


async def test_many_pages_cost_one_count_and_a_slow_count_is_used_for_longer():
    controller = Controller(seconds=0.25)
    hardware = Hardware(controller, controller)
    answers = await asyncio.gather(*(hardware.gpus() for _ in range(50)))
    [total] = answers[-1].value.by_type
    assert (total["free"], total["clusters"], total["cluster"]) == (16.3, 2, "b")
    for controller.time, calls in ((5, 1), (6, 2)):
        await hardware.gpus()
        assert controller.calls == calls


async def test_the_last_count_stands_with_its_time_and_a_reason_while_no_controller_answers():
    controller = Controller()
    hardware, controller.leads = Hardware(controller, controller), False
    assert await hardware.gpus() == Answer(None, "no controller leads at the moment")
    controller.time, controller.leads = 1, True
    counted = await hardware.gpus()
    assert (sorted(counted.value.by_cluster), counted.trouble) == (["a", "b"], "")
    controller.time, controller.leads = 2, False
    assert await hardware.gpus() == Answer(counted.value, "no controller leads at the moment", 1)
