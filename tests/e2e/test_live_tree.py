"""Tests `hyperfed tree KIND NAME`, judged by the members' own pods."""

from tests.e2e.builders import GPU, gang, group
from tests.support import until


def listed(tree):
    return {(p.cluster, p.name, p.node, p.ip) for node in tree.walk() for p in node.pod_list or ()}


def test_the_tree_has_the_pods_and_nodes_that_the_members_have(fed):
    job = fed.start(gang("llm", group("a", 3, on="west"), group("b", on="east", split=16)))
    until(lambda: fed.hub.tree(job).ready == 5)
    tree = fed.hub.tree(job, pods=True)
    assert [(n.name, n.cluster, n.ready, n.totals.min[GPU]) for n in tree.children] == [
        ("a", "west", 3, 24_000),
        ("b", "east", 2, 16_000),
    ]
    assert listed(tree) == {
        (cluster, pod["metadata"]["name"], pod["spec"]["nodeName"], pod["status"].get("podIP", ""))
        for cluster, child in (("west", "llm-a-0"), ("east", "llm-b-0"))
        for pod in fed[cluster].pods(child)
    }
    assert len(listed(tree)) == 5

    fed.finish(job)
    tree = fed.hub.tree(job, pods=True)
    assert (tree.status, tree.ready, tree.note) == (("Completed",), 0, "")
    assert {pod.phase for node in tree.walk() for pod in node.pod_list or ()} == {"Succeeded"}
