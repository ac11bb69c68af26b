"""Kueue's quota and flavors hold together with network topology and shared GPUs."""

import pytest

from hyperfed.sharing.cards import GPU, HAMI
from tests.hub import kinds as k
from tests.hub.builders import node
from tests.hub.kueue.world import KueueWorld, cluster_queue
from tests.hub.placement.test_shared_gpus import ON_HAMI, nodes
from tests.hub.racks import with_notes

POOLS = ("racks", "plain")
FLAVORS = [{"name": name, "nodeLabels": {"pool": name}} for name in POOLS]


def job(name="job", *, topology=False, limits=None):
    obj = k.batch_job(name)
    obj["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] |= limits or {}
    if topology:
        obj["spec"] = with_notes(obj["spec"], unconstrained_topology="true")
    return obj


def with_racks(*flavors, quota):
    """Only the flavor `racks` has a topology. What `quota` omits is in a second resource group."""
    world, queue = KueueWorld(), {"name": "team"}
    queue["flavors"] = [{"name": name, "nominalQuota": quota} for name in flavors]
    pools = [node(labels={"pool": name}) for name in POOLS]
    member = world.add_kueue("a", pools, queue, resourceFlavors=FLAVORS)
    member.edit("ResourceFlavor", "racks", topologyName="racks")
    return world


EVERYTHING = {GPU: 8, "cpu": 64, "memory": "1Ti", "ephemeral-storage": "1Ti"}


@pytest.mark.parametrize(
    ("flavors", "topology", "gets"),
    [
        (POOLS, True, "racks"),
        (POOLS, False, "plain"),
        (["racks"], True, "racks"),
        (["racks"], False, "racks"),
    ],
)
def test_a_flavor_with_a_topology_is_for_pods_that_ask_unless_all_have_one(flavors, topology, gets):
    world = with_racks(*flavors, quota=EVERYTHING)
    world.apply(job(topology=topology))
    assert (world.flavors(), world.running()) == ({gets}, {"a": 2})


@pytest.mark.parametrize(
    ("topology", "reason"),
    [
        (True, "ask for a topology, and no flavor of ClusterQueue team for cpu has a topologyName"),
        (False, f"ask for no topology, and every flavor of ClusterQueue team for {GPU} has a"),
    ],
)
def test_pods_that_no_flavor_of_some_resource_would_admit_are_not_sent(topology, reason):
    world = with_racks("racks", quota={GPU: 8})
    world.apply(job(topology=topology))
    assert world.runs() == []
    assert reason in world.reasons()["a"][0]
    assert world.why()["never"]


def test_pods_that_ask_for_a_topology_start_once_a_flavor_has_one():
    world = with_racks("plain", quota=EVERYTHING)
    world.apply(job(topology=True))
    assert world.runs() == []
    world.members["a"].edit("ResourceFlavor", "plain", topologyName="racks")
    world.settle()
    assert world.running() == {"a": 2}


def test_pods_cannot_have_the_topologies_of_two_flavors():
    world = with_racks("racks", quota={GPU: 8})
    world.members["a"].edit("ResourceFlavor", "unlimited", topologyName="racks")
    world.apply(job())
    assert "use 2 resource groups of ClusterQueue team" in world.reasons()["a"][0]


def test_a_whole_card_of_hamis_asks_kueue_for_no_more_resources_than_the_job_did():
    world = KueueWorld()
    world.add_kueue("a", nodes(ON_HAMI))
    world.apply(job())
    assert world.running() == {"a": 2}


def test_a_quota_of_card_memory_counts():
    world, queue = KueueWorld(), cluster_queue()
    queue["flavors"][0]["nominalQuota"][HAMI.memory] = 5000
    world.add_kueue("a", nodes(ON_HAMI), queue)
    world.apply(*(job(name, limits={HAMI.memory: 2000}) for name in ("job", "next")))
    assert (world.running(), world.runs("next")) == ({"a": 2}, [])
    assert f"{HAMI.memory} of flavor default" in world.reasons("next")["a"][0]
