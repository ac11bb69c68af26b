"""Tests how a HyperJob's children are sized, and which clusters they get."""

import pytest

from tests.hub.builders import GPU, annotated, auto, gang, group, hyperjob, job, part, task
from tests.hub.world import World

PLACES = {
    "whole, on the tightest fit": (job(pods=2), {"a": 4, "b": 2, "c": 3}, {"b": 2}),
    "in as few clusters as can be": (gang(children=3), {"a": 2, "b": 3, "c": 1}, {"b": 3}),
    "all or none": (gang(children=3, pods=2), {"a": 3, "b": 3}, {}),
    "static, larger shares first": (
        gang(pods=5, split="static"),
        {"a": 2, "b": 3},
        {"a": 2, "b": 3},
    ),
    "auto, 200 GPUs on two clusters": (auto(25), {"a": 16, "b": 12, "c": 8}, {"a": 16, "b": 9}),
    "auto, not split where it fits": (auto(20), {"a": 16, "b": 12, "c": 20}, {"c": 20}),
    "auto, the rest where it is tight": (auto(20), {"a": 16, "b": 12, "c": 8}, {"a": 16, "c": 4}),
    "auto, within maxDomains": (auto(25, maxDomains=1), {"a": 16, "b": 12, "c": 8}, {}),
    "maxDomains too low": (gang(children=3, maxDomains=2), {"a": 1, "b": 1, "c": 1}, {}),
    "maxDomains met": (gang(children=3, maxDomains=2), {"a": 1, "b": 2}, {"a": 1, "b": 2}),
    "minAvailable met": (gang(children=3, minAvailable=2), {"a": 2}, {"a": 2}),
    "minAvailable missed": (gang(children=3, minAvailable=2), {"a": 1}, {}),
    "spread to outlive a cluster": (
        gang(children=3, minAvailable=2),
        {"a": 3, "b": 3, "c": 3},
        {"a": 1, "b": 1, "c": 1},
    ),
    "Distinct": (annotated(gang(), spread="Distinct"), {"a": 2, "b": 1}, {"a": 1, "b": 1}),
    "Distinct in one cluster": (annotated(gang(), spread="Distinct"), {"a": 2}, {}),
    "clusterNames": (hyperjob(part(clusterNames=["b"]), name="job"), {"a": 1, "b": 4}, {"b": 1}),
    "the choosy group gets its cluster": (
        hyperjob(part("any"), part("choosy", clusterNames=["a"]), name="job"),
        {"a": 1, "b": 1},
        {"a": 1, "b": 1},
    ),
    "two automatic splits": (
        hyperjob(
            part("any", pods=3, split="auto"),
            part("choosy", pods=3, split="auto", clusterNames=["a", "b"]),
            name="job",
        ),
        {"a": 2, "b": 1, "c": 1, "d": 1, "e": 1},
        {"a": 2, "b": 1, "c": 1, "d": 1, "e": 1},
    ),
}


@pytest.mark.parametrize(("workload", "fleet", "expected"), PLACES.values(), ids=PLACES)
def test_placement(workload, fleet, expected):
    world = World(workload, **fleet)
    assert world.running() == expected
    assert expected or not world.placement().children


def test_max_domains_says_why_it_waits_and_what_would_help():
    world = World(auto(25, maxDomains=1), a=16, b=12, c=8)
    why = world.why()
    assert why["message"].endswith("needs 25 pods at once within 1 cluster (maxDomains)")
    assert why["never"]
    assert why["hints"] == ["without maxDomains: 1, it would start now on a, b"]
    assert world.reasons()["b"][0] == (
        f"has room for 12 of the 25 pods of task worker: they need 200 {GPU}, 8 each; 96 free"
    )


@pytest.mark.parametrize(("mode", "replicas"), [("static", 2), ("auto", 1)])
def test_other_tasks_go_to_child_0_and_count_toward_the_total(mode, replicas):
    split = {"mode": mode, "accelerators": 48}
    tasks = task("master", 1, 8), task("worker", 2, 8)
    world = World(
        hyperjob(group(*tasks, replicas=replicas, splitPolicy=split), name="job"), a=2, b=4
    )
    specs = {m["metadata"]["name"]: m["spec"] for m in world.manifests().values()}
    assert {
        name: (spec["minAvailable"], {t["name"]: t["replicas"] for t in spec["tasks"]})
        for name, spec in specs.items()
    } == {"job-trainer-0": (4, {"master": 1, "worker": 3}), "job-trainer-1": (2, {"worker": 2})}


def test_case_of_two_large_gangs_one_gets_both_clusters():
    world = World(gang("p", pods=16), gang("q", pods=16), a=16, b=16)
    assert world.running("p") == {"a": 16, "b": 16}
    assert not world.placement("q").children
    world.finish("p")
    assert world.running("q") == {"a": 16, "b": 16}


def test_optional_children_follow_as_room_appears():
    world = World(job("other"), gang(children=3, minAvailable=2), a=3)
    assert (world.running(), world.phase()) == ({"a": 2}, "Running")
    assert "job-g-2" in world.why()["message"]
    world.finish("other")
    assert world.running() == {"a": 3}


def test_an_elastic_child_is_admitted_with_its_minimum():
    workload = job(pods=4, minAvailable=2)
    world = World(workload, a=2)
    assert world.why()["hints"] == [
        "with the annotation hyperfed.io/elastic, it would start now on a"
    ]
    world.apply(annotated(workload, elastic="true"))
    assert world.placement().children["job"].hosts == ({"a-0": 1, "a-1": 1},)


def pool(nodes):
    return [{"maxNodes": nodes, "resources": {GPU: 8}}]


def test_an_autoscaler_is_counted_on_only_when_real_nodes_will_not_do():
    world = World(b=3)
    world.join("a", 0, autoscaling=pool(2))
    world.apply(job("p", 2), job("q", 2), job("r", 2))
    clusters = [[c.cluster for c in world.placement(name).children.values()] for name in "pqr"]
    assert clusters == [["b"], ["a"], []]


def test_nodes_that_exist_count_against_their_pool():
    world = World()
    world.join("a", 2, autoscaling=pool(3))
    world.apply(job("over", 4), job("job", 3))
    assert world.why("over")["never"]
    assert world.placement().children


def test_a_pool_without_a_real_limit_is_affordable():
    world = World()
    world.join("a", 0, autoscaling=pool(2**31 - 1))
    world.apply(job(pods=100))
    assert world.placement().children["job"].cluster == "a"
