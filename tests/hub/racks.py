"""Builds clusters with racks and blocks, and jobs that care about them."""

from dataclasses import replace

from hyperfed import features
from hyperfed.topology.tiers import Topology, label_tiers
from tests.hub.builders import node
from tests.hub.world import World

RACK, BLOCK = "example.com/rack", "example.com/block"
TOPOLOGY = Topology(label_tiers([RACK, BLOCK]))
KUEUE = "kueue.x-k8s.io/podset-"


def racks(*sizes, per_block=2):
    """Racks r0, r1 and so on, with that many nodes each, in blocks b0, b1 and so on."""
    return [
        node(labels={RACK: f"r{rack}", BLOCK: f"b{rack // per_block}"})
        for rack, size in enumerate(sizes)
        for _ in range(size)
    ]


def racked(*objects, topology=TOPOLOGY, **clusters):
    world = World(**clusters)
    for name in clusters:
        report(world, name, topology=topology, features=features.ALL)
    world.apply(*objects)
    return world


def report(world, cluster, **info):
    member = world.members[cluster]
    member.info, member.sent = replace(member.info, **info), None
    world.settle()


def within(tier):
    key = "highestTierName" if isinstance(tier, str) else "highestTierAllowed"
    return {"networkTopology": {"mode": "hard", key: tier}}


def partitioned(count, size, tier=1):
    return {"partitionPolicy": {"totalPartitions": count, "partitionSize": size} | within(tier)}


def with_notes(owner, **notes):
    """Gives the pod template of `owner` Kueue's annotations, named without their prefix."""
    own = {KUEUE + key.replace("_", "-"): str(value) for key, value in notes.items()}
    return owner | {"template": owner["template"] | {"metadata": {"annotations": own}}}
