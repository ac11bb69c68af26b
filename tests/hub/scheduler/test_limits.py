"""Tests workloads of 1,000 children and 100,000 pods, on 12,500 nodes.

`pytest -s` shows the figures.
"""

import time
from dataclasses import replace

import pytest

from hyperfed.kinds.template import digest_of
from hyperfed_hub.model.records import Stage
from hyperfed_hub.model.reports import ChildReport, Presence, Report, TaskReport
from hyperfed_services.store import format as fmt
from tests.hub import builders as b
from tests.hub.world import World

MOST_BYTES = 1.4 * 2**20
MOST_CPU_SECONDS = 15
CLUSTERS, NODES = 5, 2500


def different_groups():
    groups = (
        b.group(b.task(replicas=100, pod=b.asking({b.GPU: 1, "cpu": f"{n + 1}m"})), name=f"g{n}")
        for n in range(1000)
    )
    return b.hyperjob(*groups, name="job")


def one_pod_a_node():
    return b.hyperjob(b.group(b.task(replicas=25, pod=b.APART), replicas=500), name="job")


WORKLOADS = {
    "1,000 identical children": (lambda: b.gang(children=1000, pods=100, gpus=1), 100_000),
    "1,000 different groups": (different_groups, 100_000),
    "one automatic split": (lambda: b.auto(100_000, gpus=1), 100_000),
    "whole nodes": (lambda: b.gang(children=1000, pods=12_500, split="static"), 12_500),
    "anti-affinity": (one_pod_a_node, 12_500),
}


def answer(world, presence):
    """The fake members bind pod by pod, which would take most of the time here."""
    for name in world.members:
        report = Report()
        for order in world.orders(name):
            tasks = (TaskReport("worker", pending=order.about.template.pods),)
            uid = digest_of(order.id.child) + digest_of(order.id.child * 2)
            report.children[order.id] = ChildReport(order.id, presence, member_uid=uid, tasks=tasks)
        world.state.report(name, report)
    world.decide()


@pytest.mark.long
@pytest.mark.parametrize(("build", "pods"), WORKLOADS.values(), ids=WORKLOADS)
def test_a_workload_at_the_limits_is_explained_placed_and_stored(build, pods):
    world, seconds = World(**{f"c{n}": [b.node()] * NODES for n in range(CLUSTERS)}), {}

    def timed(name, action):
        started = time.process_time()
        result = action()
        seconds[name] = round(time.process_time() - started, 2)
        return result

    last = world.members["c0"].nodes["c0-0"]
    world.state.report("c0", Report(nodes={last.name: replace(last, ready=False)}))
    world.put(build())
    assert not timed("one node short", world.decide)
    why = timed("explained", world.why)
    assert (why["never"], len(why["reasons"])) == (False, CLUSTERS)

    world.state.report("c0", Report(nodes={last.name: last}))
    timed("placed", world.decide)
    timed("checked", lambda: answer(world, Presence.ACCEPTED))
    timed("created", lambda: answer(world, Presence.PRESENT))
    children = world.placement().children.values()
    assert sum(child.template.pods for child in children if child.stage is Stage.CREATED) == pods
    sizes = [len(world.stored[world.uids["job"]]), len(fmt.encode(timed("status", world.status)))]
    print(seconds, sizes)
    assert max(sizes) < MOST_BYTES
    assert max(seconds.values()) < MOST_CPU_SECONDS
