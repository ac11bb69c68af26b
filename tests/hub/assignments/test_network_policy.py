"""Tests who may connect to the pods of a process group that has several children."""

from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest

from hyperfed import features, selectors
from hyperfed_hub.assignments.manifests import network_policy
from hyperfed_hub.model.reports import Report
from tests.hub.assignments.test_rendezvous import TORCH, specs
from tests.hub.builders import gang
from tests.hub.world import World

OFF = "--disable-network-policy=true"


def fleet(workload, old=(), **clusters):
    world = World()
    for name, nodes in clusters.items():
        world.join(name, nodes, network="fabric")
        member = world.members[name]
        abilities = frozenset() if name in old else frozenset({features.NETWORK_POLICIES})
        member.info, member.sent = replace(member.info, features=abilities), None
    world.settle()
    world.apply(workload)
    return world


def policies(world, cluster):
    orders = (order for order in world.orders(cluster) if order.peers)
    return [network_policy(o.id.uid, o.about, o.peers)["spec"] for o in orders]


def selects(selector, job):
    return selectors.matches(selectors.from_object(selector), {"volcano.sh/job-name": job})


def admits_job(policy, job):
    sources = policy["ingress"][0]["from"]
    return any(selects(each["podSelector"], job) for each in sources if "podSelector" in each)


def admits_address(policy, address):
    blocks = (each["ipBlock"] for each in policy["ingress"][0]["from"] if "ipBlock" in each)
    return any(ip_address(address) in ip_network(block["cidr"]) for block in blocks)


def report_addresses(world, cluster, addresses):
    [(id_, report)] = world.state.members[cluster].children.items()
    world.state.report(cluster, Report(children={id_: replace(report, addresses=addresses)}))
    world.wait(1)


def test_one_policy_admits_the_siblings_in_a_cluster_and_volcanos_stay_on():
    world = fleet(gang(children=3, plugins=TORCH), a=3)
    [policy] = policies(world, "a")
    names = [f"job-g-{index}" for index in range(3)]
    assert all(selects(policy["podSelector"], name) and admits_job(policy, name) for name in names)
    assert not selects(policy["podSelector"], "other")
    assert not admits_job(policy, "other")
    assert not any(OFF in spec["plugins"]["svc"] for spec in specs(world))
    assert not any(order.wants_addresses for order in world.orders("a"))
    world.finish(child="job-g-0")
    [policy] = policies(world, "a")
    assert selects(policy["podSelector"], "job-g-2")


def test_pods_in_other_clusters_are_admitted_by_their_present_addresses():
    world = fleet(gang(plugins=TORCH), a=1, b=1)
    assert all(order.wants_addresses for name in "ab" for order in world.orders(name))
    report_addresses(world, "b", ("10.2.0.4", "fd00::4"))
    [policy] = policies(world, "a")
    tried = "10.2.0.4", "fd00::4", "10.2.0.5", "fd00::5"
    assert [admits_address(policy, address) for address in tried] == [True, True, False, False]
    report_addresses(world, "b", None)
    assert policies(world, "a") == [policy]
    report_addresses(world, "b", ("10.2.0.5",))
    [policy] = policies(world, "a")
    assert [admits_address(policy, address) for address in tried] == [False, False, True, False]
    assert len(world.runs()) == 2


def test_a_group_runs_open_beside_an_agent_that_keeps_no_policies_and_says_so():
    world = fleet(gang(plugins=TORCH), old=["b"], a=1, b=1)
    assert world.running() == {"a": 1, "b": 1}
    assert policies(world, "a") == policies(world, "b") == []
    assert all(OFF in spec["plugins"]["svc"] for spec in specs(world))
    said = "NoNetworkPolicy: any pod may connect to this attempt; upgrade the agent of b"
    assert world.events().count(said) == 1


@pytest.mark.parametrize(
    ("flags", "count"),
    [([OFF], 0), (["-disable-network-policy"], 0), ([OFF, "--disable-network-policy=false"], 1)],
)
def test_a_user_can_do_without(flags, count):
    world = fleet(gang(template={"plugins": {"svc": flags}}, plugins=TORCH), a=2)
    assert len(policies(world, "a")) == count
