"""Compares the hub's answers with all that the model of kube-scheduler allows."""

from collections import Counter
from dataclasses import replace

import pytest

from hyperfed.pods import HOSTNAME
from hyperfed_hub.dryrun.plan import preview
from tests.hub import builders as b
from tests.hub.devices import DeviceMember, DeviceWorld
from tests.sandbox.claims.cases import BOUND, LABEL, PENDING, Case, class_objects


def answer(case):
    world = DeviceWorld()
    world.members["a"] = member = DeviceMember("a", 0)
    for node in case.nodes:
        labels = {HOSTNAME: node.name, LABEL: case.name}
        plain = b.node(0, {"cpu": node.cpu - node.used_cpu}, labels)
        member.plain[node.name] = replace(plain, name=node.name)
    member.publish(*class_objects(), *case.device_objects())
    world.configure("a")
    [planned] = preview(world.scheduler, [world.checked(case.job())], 0)
    return planned


@pytest.mark.parametrize("cases", [60, pytest.param(2000, marks=pytest.mark.long)])
def test_what_the_hub_places_is_bound_in_every_order(cases):
    verdicts = Counter()
    for case in map(Case, range(cases)):
        try:
            verdicts[case.judge(answer(case))] += 1
        except AssertionError as error:
            pytest.fail(f"seed {case.seed}: {error}")
    print(verdicts)
    assert min(verdicts[BOUND], verdicts[PENDING]) > cases / 4
