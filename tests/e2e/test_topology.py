"""Tests that hard topology constraints hold in members whose scheduler knows nothing of them."""

from contextlib import ExitStack, closing

import pytest

from hyperfed import Client
from hyperfed.fleet import load_fleet
from tests.e2e.builders import vcjob
from tests.e2e.charted import ChartedSandbox
from tests.e2e.federation import PATIENCE, Federation
from tests.e2e.member import Member
from tests.support import ROOT, until

pytestmark = pytest.mark.long

RACK = "example.com/rack"
IN_A_RACK = {"networkTopology": {"mode": "hard", "highestTierName": "rack"}}


@pytest.fixture(scope="module")
def racked(tmp_path_factory):
    """West has two racks of 3 nodes, by labels. East has racks of 4 and 2, by HyperNodes."""
    folder, fleet = (
        tmp_path_factory.mktemp("racked"),
        load_fleet(ROOT / "examples/racks/fleet.yaml"),
    )
    with ExitStack() as stack:
        box = stack.enter_context(ChartedSandbox(folder / "sandbox"))
        box.up(fleet)
        members = {
            name: stack.enter_context(closing(Member(name, box.kubeconfig(name), folder)))
            for name in ("west", "east")
        }
        yield Federation(box, stack.enter_context(Client(box.config)), members, {})


@pytest.fixture
def fed(racked):
    yield racked
    racked.reset()
    assert not racked.new_tracebacks()


def racks_of(member, job, pods):
    """The rack of each pod, in the order of their names, once that many are bound."""

    def bound():
        racks = {n["metadata"]["name"]: n["metadata"]["labels"][RACK] for n in member.list("Node")}
        own = sorted(member.pods(job), key=lambda pod: pod["metadata"]["name"])
        found = [racks.get(pod["spec"].get("nodeName")) for pod in own]
        return len(found) == pods and all(found) and found

    return until(bound, PATIENCE)


def test_a_gang_waits_with_the_numbers_and_starts_when_a_rack_frees(fed):
    def said(*words, **options):
        return " ".join(fed.cli(*words, **options).stdout.split())

    small = vcjob("small", **IN_A_RACK)
    small["metadata"]["annotations"] = {"hyperfed.io/cluster-names": "east"}
    here = {"nodeSelector": {"kubernetes.io/hostname": "east-0"}}
    fed.hub.apply(vcjob("blocker", pod=here))
    racks_of(fed["east"], "blocker", 1)
    fed.hub.apply(vcjob("gang", 4, **IN_A_RACK))
    reason = "east not now needs 4 nodes in one rack; the most free is 3"
    until(lambda: reason in said("describe", "vcjob/gang"), PATIENCE / 3)
    assert "small in rack b1-r1" in said("plan", given=[small])
    assert "Network tiers: 1 (rack), 2 (block)" in said("describe", "cluster/east")
    fed.cli("delete", "vcjob/blocker")
    assert racks_of(fed["east"], "gang", 4) == ["r1"] * 4
    assert "Network domains: gang rack b1-r1" in said("describe", "vcjob/gang")


@pytest.mark.parametrize("cluster", ["west", "east"])
def test_partitions_and_their_replacement_pods_keep_to_their_racks(fed, cluster):
    job, member = vcjob("pairs", 4), fed[cluster]
    job["metadata"]["annotations"] = {"hyperfed.io/cluster-names": cluster}
    job["spec"]["tasks"][0]["partitionPolicy"] = {
        "totalPartitions": 2,
        "partitionSize": 2,
    } | IN_A_RACK
    fed.hub.apply(job)
    racks = racks_of(member, "pairs", 4)
    assert racks[0] == racks[1] != racks[2] == racks[3]
    # A pod that has lost its node waits, although the other rack has a free one.
    first = next(p for p in member.pods("pairs") if p["metadata"]["name"] == "pairs-worker-0")
    own = [
        n["metadata"]["name"]
        for n in member.list("Node")
        if n["metadata"]["labels"][RACK] == racks[0]
    ]
    for name in own:
        member.patch("Node", name, {"spec": {"unschedulable": True}})
    path = "/api/v1/namespaces/default/pods/pairs-worker-0"
    member.request("DELETE", path)

    def refused():
        pod = member.request("GET", path)[1]
        conditions = str(pod.get("status", {}))
        return (
            pod["metadata"].get("uid") != first["metadata"]["uid"] and "node affinity" in conditions
        )

    until(refused, PATIENCE)
    for name in own:
        member.patch("Node", name, {"spec": {"unschedulable": False}})
    assert racks_of(member, "pairs", 4) == racks
