"""A cluster's network domains are listed with what is free, and add up to `get gpus`."""

from collections import Counter

import pytest

from hyperfed.fleet import Fleet
from hyperfed.resources import ClusterNetwork
from hyperfed.topology.tiers import Tier, Topology, hypernode_label
from hyperfed_hub.dryrun.plan import state_of
from hyperfed_hub.scheduler.scheduler import HOLD_AFTER, Scheduler
from hyperfed_hub.status import network_domains
from hyperfed_hub.status.gpu_inventory import COUNTS, GpuInventory
from hyperfed_hub.status.network_domains import describe_network
from tests.hub.builders import GPU, job, node
from tests.hub.racks import BLOCK, RACK, racked, racks
from tests.hub.world import World


def network(scheduler, cluster="a"):
    found = {}
    list(describe_network(scheduler, scheduler.now, cluster, found))
    return ClusterNetwork.model_validate(found)


def listed(world):
    return [
        (domain.name, domain.parent, count.largest_gang.nodes, count.free)
        for tier in network(world.scheduler).tiers
        for domain in tier.domains
        for count in domain.gpus
    ]


def test_domains_are_listed_with_what_is_free():
    assert listed(racked(job(gpus=3), a=racks(2, 1, 1))) == [
        ("b0/r0", "b0", 1, 13),
        ("b0/r1", "b0", 1, 8),
        ("b1/r2", "b1", 1, 8),
        ("b0", "", 2, 21),
        ("b1", "", 1, 8),
    ]


def test_no_gang_could_start_on_what_is_reserved_and_nothing_is_free_in_a_silent_cluster():
    world = racked(job("old"), job("large", 3), a=racks(3))
    assert listed(world)[0] == ("b0/r0", "b0", 2, 16)
    world.wait(HOLD_AFTER)
    assert listed(world)[0] == ("b0/r0", "b0", 0, 16)
    world.disconnect("a")
    [rack] = network(world.scheduler).tiers[0].domains
    assert (rack.gpus[0].unhealthy, rack.nodes.ready, rack.resources["cpu"].free) == (24, 0, "0")


@pytest.mark.parametrize(
    "own",
    [
        {"used": {GPU: 1}},
        {"sharing": {"scheme": "time-slicing", "replicas": 4}, "used": {GPU: 1}},
        {"sharing": {"scheme": "mig-mixed", "profiles": {"1g.10gb": 4, "3g.40gb": 1}}},
        {"sharing": {"scheme": "hami"}},
        {"resources": {"cpu": 8}, "devices": [{"class": "gpu.nvidia.com", "count": 2, "used": 1}]},
    ],
)
def test_each_tier_adds_up_to_the_cluster_s_physical_gpus(own):
    def group(labels, **fields):
        return {"count": 2, "resources": {"cpu": 8, GPU: 2}, "labels": labels} | own | fields

    groups = [group({RACK: rack, BLOCK: "b"}) for rack in ("r1", "r2")]
    groups += [group({RACK: "r2", BLOCK: "b"}, unschedulable=True), group({BLOCK: "b"})]
    fleet = {"clusters": [{"name": "a", "topology": [RACK, BLOCK], "nodes": groups}]}
    scheduler = Scheduler(state_of(Fleet.model_validate(fleet)))
    [[expected]] = GpuInventory(scheduler).by_cluster(scheduler.now)
    found = network(scheduler)
    assert [count.model_dump(by_alias=True) for count in found.gpus] == [expected]
    assert [domain.gpus[0].total for domain in found.tiers[0].domains] == [4, 8]
    assert [bool(tier.outside) for tier in found.tiers] == [True, False]
    for tier in found.tiers:
        total = Counter()
        for part in filter(None, (*tier.domains, tier.outside)):
            total.update(part.gpus[0].model_dump(include=set(COUNTS)))
        assert dict(total) == pytest.approx({name: expected[name] for name in COUNTS})


def test_a_hypernode_s_parent_may_skip_a_tier():
    tiers = tuple(Tier((hypernode_label(n),), n) for n in (1, 2, 3))
    leaf = node(labels={hypernode_label(1): "leaf", hypernode_label(3): "top"})
    world = racked(topology=Topology(tiers), a=[leaf])
    assert listed(world) == [("leaf", "top", 1, 8), ("top", "", 1, 8)]
    assert network(world.scheduler).tiers[1].outside.nodes.total == 1


def test_a_cluster_without_tiers_says_why():
    plain = network(World(a=1).scheduler)
    assert (plain.reported, plain.tiers, plain.problem, plain.gpus[0].total) == (True, [], "", 8)
    assert not network(World(a=1).scheduler, "b").reported
    unread = Topology(unread="its agent may not read HyperNodes")
    assert network(racked(topology=unread, a=1).scheduler).problem == unread.unread
    world = racked(topology=Topology(broken="x is in a cycle"), a=1)
    assert network(world.scheduler).problem == "its HyperNodes form no tree: x is in a cycle"


def test_domains_beyond_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(network_domains, "MOST_DOMAINS", 4)
    tiers = network(racked(a=racks(1, 1, 1)).scheduler).tiers
    assert [(len(tier.domains), tier.omitted, tier.outside) for tier in tiers] == [
        (2, 1, None),
        (2, 0, None),
    ]
