"""Tests how the agent reads a cluster's network, and how it gives partitions their domains."""

import pytest

from hyperfed import marks
from hyperfed.errors import ConfigError
from hyperfed.pods import HOSTNAME, REQUIRED, NodeRules
from hyperfed.selectors import from_labels
from hyperfed.topology.constraints import NO_INDEX, PodIndex
from hyperfed.topology.partitions import Partitions, write_mark
from hyperfed.topology.tiers import hypernode_label
from hyperfed.v1.member_pb2 import Node
from hyperfed_agent.core.cluster.hypernodes import HyperNodeTree, read_hypernode
from hyperfed_agent.core.cluster.topology import ClusterTopology, check_labels, read_levels
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import POD
from tests.agent.objects import CREATE, Work, hypernode, inner, kueue_topology

BY_ID = PodIndex((("id", 1),))


def tree(*hypernodes):
    return HyperNodeTree(map(read_hypernode, hypernodes))


def test_nodes_are_found_by_name_pattern_and_label():
    found = tree(
        hypernode("exact", 1, {"exactMatch": {"name": "a"}}),
        hypernode("pattern", 1, {"regexMatch": {"pattern": r"^gpu-[[:digit:]]+\z"}}),
        hypernode("bad", 1, {"regexMatch": {"pattern": "(?=x"}}, {"labelMatch": {}}),
        hypernode("slow", 1, {"regexMatch": {"pattern": "^(x+)+y$"}}),
        hypernode("label", 1, {"labelMatch": {"matchLabels": {"rack": "7"}}}),
        hypernode("spine", 3, *inner("exact", "pattern", "missing"), tierName="block"),
        {"metadata": {"name": "senseless"}, "spec": {"members": 7}},
    )

    def path(name, **labels):
        return list(found.labels_of(name, labels).values())

    assert [(tier.number, tier.names) for tier in found.tiers] == [(1, ()), (3, ("block",))]
    assert (path("a"), path("gpu-12")) == (["exact", "spine"], ["pattern", "spine"])
    assert (path("b", rack="7"), path("a", rack="7")) == (["label"], ["exact", "spine"])
    assert (path("x" * 200), found.broken) == ([], "")


@pytest.mark.parametrize(
    ("members", "fault"),
    [
        ({"a": ["leaf"], "b": ["leaf"]}, "leaf is a member of both a and b"),
        ({"a": ["leaf", "b"], "b": ["a"]}, "a is a member of itself, directly or through others"),
    ],
)
def test_a_broken_tree_is_named(members, fault):
    leaf = hypernode("leaf", 1, {"exactMatch": {"name": "n"}})
    found = tree(leaf, *(hypernode(name, 2, *inner(*own)) for name, own in members.items()))
    assert (found.broken, list(found.labels_of("n", {}).values())) == (fault, ["leaf", "a"])


def test_tiers_come_from_the_first_source_that_there_is():
    def tiers(labels, *hypernodes):
        topology = ClusterTopology(labels, lambda old, new: seen.append(dict(new.labels)))
        topology.node_changed(None, Node(name="n"))
        levels = [read_levels(kueue_topology("t", "x/block", "x/rack", HOSTNAME))]
        topology.sources_changed(map(read_hypernode, hypernodes), levels, "")
        return [(tier.number, *tier.labels) for tier in topology.message.tiers]

    seen, leaf = [], hypernode("leaf", 1, {"exactMatch": {"name": "n"}})
    unnumbered = [(0, "x/rack", "x/block"), (0, "x/block")]
    assert tiers(()) == [(1, "x/rack", "x/block"), (2, "x/block")]
    assert tiers(["own"], leaf) == [(1, "own"), *unnumbered]
    assert tiers((), leaf) == [(1, hypernode_label(1)), *unnumbered]
    assert seen == [{}, {}, {}, {hypernode_label(1): "leaf"}]


@pytest.mark.parametrize("labels", [["a,b"], ["a", "a"]])
def test_bad_topology_labels_are_refused(labels):
    with pytest.raises(ConfigError, match="topology label"):
        check_labels(labels)


def start(bench, index, mark=None):
    work, racks = Work(), [from_labels({"rack": rack}) for rack in ("r0", "r1")]
    mark = mark or write_mark({"worker": Partitions.of(2, index, racks)})
    work.manifest["metadata"]["annotations"][marks.PARTITIONS] = mark
    bench.orders(work.order(CREATE))
    # The watch never shows the patches.
    bench.faults["patch", "Pod"] = Reply(200)
    return work


def add_gated(bench, work, number, gates=(), affinity=None):
    pod = bench.objects[bench.pod(work, number, "Pending", node="")]
    pod["metadata"]["labels"]["id"] = str(number)
    pod["spec"]["schedulingGates"] = [{"name": name} for name in (*gates, marks.TOPOLOGY_GATE)]
    pod["spec"]["affinity"] = affinity or {}
    return bench.put(pod)


def given(bench):
    """The node affinity terms of each pod whose gate was lifted, by the pod's number."""
    patches = (request for request in bench.sent("patch") if request.ref.type == POD)
    return {
        int(request.ref.name.rpartition("-")[2]): [
            " ".join(map(str, term.labels))
            for step in request.operations
            if step["path"] == "/spec/affinity"
            for term in NodeRules.of({"affinity": step["value"]}).terms
        ]
        for request in patches
    }


def test_a_pod_gets_the_domain_of_its_index_beside_its_own_affinity(bench):
    work = start(bench, BY_ID)
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    add_gated(bench, work, 3, affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})
    add_gated(bench, work, 1)
    add_gated(bench, work, 4)
    add_gated(bench, work, 2, gates=["kueue.x-k8s.io/topology"])
    assert given(bench) == {
        3: ["a Exists rack=r1", "b Exists rack=r1"],
        1: ["rack=r0"],
        4: ["rack=r0"],
        2: [],
    }
    assert len(bench.sent("patch")) == 4


def test_a_pod_without_an_index_takes_the_place_of_the_one_that_it_replaces(bench):
    work = start(bench, NO_INDEX)
    pods = [add_gated(bench, work, number) for number in range(4)]
    assert given(bench) == {0: ["rack=r0"], 1: ["rack=r0"], 2: ["rack=r1"], 3: ["rack=r1"]}
    for number, pod in enumerate(pods):
        pod["metadata"]["labels"][marks.POD_PARTITION] = str(number // 2)
        del pod["spec"]["schedulingGates"]
        bench.put(pod | {"status": {"phase": "Failed" if number == 2 else "Running"}})
    bench.restart()
    add_gated(bench, work, 9)
    assert given(bench)[9] == ["rack=r1"]


def test_pods_wait_while_their_domain_is_unknown_or_cannot_be_written(bench):
    work = start(bench, BY_ID, mark='{"worker": [2, [[], 0], [], [[0, 1]]]}')
    add_gated(bench, work, 0)
    bench.advance(5)
    assert (given(bench), bench.hub.child(work).reason) == ({}, "TopologyGate")
    bench.faults["patch", "Pod"] = Reply(403, message="no right to patch pods")
    sound = write_mark({"worker": Partitions.of(2, BY_ID, [from_labels({"rack": "r0"})])})
    notes = bench.objects[work.ref]["metadata"]["annotations"]
    bench.change(work.ref, annotations=notes | {marks.PARTITIONS: sound})
    assert "no right to patch pods" in bench.hub.child(work).message
