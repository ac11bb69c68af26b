"""A node that dies under a pod is avoided, and its cluster isn't."""

from dataclasses import replace

import pytest

from hyperfed.kinds.template import Template
from hyperfed.pods import HOSTNAME, REQUIRED
from tests.hub import builders as b
from tests.hub import kinds

DELAY = 600
ZONES = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "xy"]
CHOOSY = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": ZONES}}}}


def set_ready(world, node, ready):
    nodes = world.members["a"].nodes
    nodes[node] = replace(nodes[node], ready=ready)


def allowed(world, labels=None):
    """The nodes that the member's own scheduler could give each pod set."""
    return [
        [
            name
            for name, node in world.members["a"].nodes.items()
            if pod_set.shape.rules.selects(name, labels or node.labels)
        ]
        for pod_set in Template(world.manifest()).pod_sets()
    ]


def kill_node(world):
    set_ready(world, "a-0", False)
    world.crash()
    world.wait(DELAY)


@pytest.mark.parametrize(
    "workload", [b.job(), b.job(pod=CHOOSY), b.auto(1), kinds.tfjob(), kinds.batch_job()]
)
def test_the_next_attempt_may_use_every_node_but_that_one(workload):
    world = kinds.KindWorld(workload, a=[b.node(labels={"zone": zone}) for zone in "xyx"])
    kill_node(world)
    assert ([id_.attempt for _, id_ in world.attempts()], [*world.running()]) == ([2], ["a"])
    assert {tuple(nodes) for nodes in allowed(world)} == {("a-1", "a-2")}


def test_the_jobs_own_affinity_still_holds():
    world = kinds.KindWorld(b.job(pod=CHOOSY), a=[b.node(labels={"zone": "x"})] * 2)
    kill_node(world)
    assert allowed(world, {"zone": "z", HOSTNAME: "a-1"}) == [[]]


def test_a_node_that_is_back_is_used_again():
    world = kinds.KindWorld(b.job(), a=1)
    kill_node(world)
    assert world.running() == {}
    set_ready(world, "a-0", True)
    world.settle()
    assert (world.running(), allowed(world)) == ({"a": 1}, [["a-0"]])


def test_an_attempt_does_not_grow_onto_a_node_that_its_pods_keep_off():
    world = kinds.KindWorld(b.job(), a=2)
    member = world.members["a"]
    [[name]] = [running.pods["worker"] for running in member.jobs.values()]
    member.nodes[name] = replace(member.nodes[name], ready=False)
    world.crash()
    world.wait(DELAY + 1)
    member.nodes[name] = replace(member.nodes[name], ready=True)
    world.apply(b.job(pods=2))
    assert world.placement().children["job"].template.pods == 1
    member.nodes["a-2"] = replace(member.nodes[name], name="a-2", labels={})
    world.settle()
    child = world.placement().children["job"]
    assert (child.attempt, set(child.hosts[0])) == (2, member.nodes.keys() - {name})
