"""Tests that the cards which HAMi shares out are reported, with what pods hold of each."""

from hyperfed.fleet import FleetCluster
from hyperfed.sharing.cards import GPU, HAMI
from hyperfed_sandbox.fleet_objects import cluster_objects
from tests.agent.objects import CREATE, Work


def test_a_node_and_a_child_report_the_same_card_by_its_position(bench):
    group = {"resources": {GPU: 2}, "sharing": {"scheme": "hami", "memory": "1Gi"}}
    [node] = cluster_objects(FleetCluster(name="n", nodes=[group]))
    bench.put(node | {"apiVersion": "v1"})
    assert bench.hub.parts[-1].nodes[0].allocatable["card.hami.1.memory"] == 1_024_000
    bench.orders((work := Work()).order(CREATE))
    bench.pod(work, 0, node="n-0", annotations={HAMI.pod_annotation: "GPU-n-0-1,NVIDIA,300,20:;"})
    last = bench.hub.parts[-1]
    assert {name: n for name, n in last.usage[0].used.items() if name.startswith("card")} == {
        "card.hami.1.slots": 1000,
        "card.hami.1.memory": 300_000,
        "card.hami.1.cores": 20_000,
    }
    assert last.children[0].usage == last.usage
