"""Tests the NetworkPolicies of a process group, as real API servers hold them.

None enforces them.
"""

import json

import pytest

from tests.e2e.builders import gang, group
from tests.support import until


def policies(member):
    found = json.loads(member.kubectl("get", "networkpolicies", "-o", "json"))["items"]
    return {policy["metadata"]["name"]: policy["spec"] for policy in found}


def admitted(member):
    sources = (each for spec in policies(member).values() for each in spec["ingress"][0]["from"])
    return sorted(each["ipBlock"]["cidr"] for each in sources if "ipBlock" in each)


def addresses(member, job):
    return sorted(f"{pod['status']['podIP']}/32" for pod in member.pods(job))


@pytest.mark.long
def test_each_cluster_admits_just_the_pods_of_the_other(fed):
    west, east = fed["west"], fed["east"]
    groups = group("w", 2, on="west"), group("e", 2, on="east")
    try:
        for name in ("west", "east"):
            fed.cli("cluster", "set", name, "--network", "fabric")
        job = fed.start(gang("train", *groups, plugins={"pytorch": []}))
        until(lambda: admitted(west) == addresses(east, "train-e-0"))
        until(lambda: admitted(east) == addresses(west, "train-w-0"))
        assert "train-w-0" in policies(west)
        fed.hub.delete(job)
        until(lambda: policies(west) == policies(east) == {})
    finally:
        for name in ("west", "east"):
            fed.hub.patch(fed.hub.get("cluster", name), patch={"spec": {"network": None}})
