"""Tests what the agent reports of the network, on a real API server and with its chart's rights."""

import pytest

from hyperfed.topology.tiers import hypernode_label
from hyperfed_agent.watch import topology_watches
from hyperfed_sandbox.standin.crds import _crd
from hyperfed_sandbox.standin.provision import install
from tests.agent.objects import hypernode, kueue_topology
from tests.support import eventually

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
HYPERNODES = "/apis/topology.volcano.sh/v1alpha1/hypernodes"


@pytest.mark.variant
@pytest.mark.usefixtures("documented_rights")
async def test_hypernodes_and_a_topology_that_comes_later_are_reported(rig, kube, monkeypatch):
    monkeypatch.setattr(topology_watches, "_DISCOVERY_SECONDS", 0.2)
    monkeypatch.setattr(topology_watches, "_BATCH_SECONDS", 0)

    def tiers():
        return [tier.labels[0] for tier in hub.member.topology.tiers]

    await kube.create("/api/v1/nodes", {"metadata": {"name": "racked-1"}})
    await kube.create(HYPERNODES, hypernode("leaf", 1, {"regexMatch": {"pattern": "^racked-"}}))
    hub = await rig.start()
    await eventually(lambda: "racked-1" in hub.nodes)
    assert (tiers(), hub.nodes["racked-1"].labels[tiers()[0]]) == ([hypernode_label(1)], "leaf")

    topology = kueue_topology("default", "block", "rack")
    crd = _crd(topology["apiVersion"], "Topology", [], {}, scope="Cluster")
    crd["metadata"]["name"] = "topologies.kueue.x-k8s.io"
    crd["spec"]["names"]["plural"] = "topologies"
    await install(kube, [crd], [])
    await kube.create(f"/apis/{topology['apiVersion']}/topologies", topology)
    await kube.delete(f"{HYPERNODES}/leaf")
    await eventually(lambda: tiers() == ["rack", "block"] and not hub.nodes["racked-1"].labels)

    await kube.delete(f"{CRDS}/{crd['metadata']['name']}")
    await kube.delete("/api/v1/nodes/racked-1")
    await eventually(lambda: not tiers())
