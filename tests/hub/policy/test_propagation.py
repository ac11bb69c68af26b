"""Tests which propagation policy selects a job, and where that lets it go."""

import pytest

from hyperfed import registry
from hyperfed.manifests import load
from hyperfed_hub.policy.derived import policy_named, policy_names
from tests.hub import builders as b
from tests.hub import kinds
from tests.hub.builders import AGGREGATED, DYNAMIC, gang, job, only, policy, selecting, weighted
from tests.hub.world import World
from tests.support import reference_files

WIDE = {"kind": registry.CLUSTER_PROPAGATION_POLICY}
BY_NAME = {"selector": selecting(name="job")}
BY_LABEL = {"selector": selecting(labelSelector={"matchLabels": {"team": "x"}})}
URGENT = {"spec": {"priority": 9}}

CLAIMS = {
    "namespaced over cluster-wide": ({}, WIDE | URGENT | BY_NAME),
    "priority over closeness": (URGENT, BY_NAME),
    "name over labels": (BY_NAME, BY_LABEL),
    "labels over kind": (BY_LABEL, {}),
    "the first name": ({"name": "first"}, {}),
    "another job's": ({}, URGENT | {"selector": selecting(name="other")}),
    "another namespace's": (WIDE, WIDE | URGENT | {"selector": selecting(namespace="other")}),
}


@pytest.mark.parametrize(("winner", "loser"), CLAIMS.values(), ids=CLAIMS)
def test_which_policy_wins(winner, loser):
    policies = (
        policy(**{"name": "winner"} | winner, clusterAffinity=only("b")),
        policy(**{"name": "loser"} | loser, clusterAffinity=only("a")),
    )
    world = World(*policies, b.with_metadata(job(), labels={"team": "x"}), a=1, b=1)
    assert world.running() == {"b": 1}


def fleet(*objects):
    world = World()
    world.join("a", 4, {"tier": "gold"}, region="east", zone="e1", provider="own")
    world.join("b", 3, {"tier": "gold"}, region="east", zone="e2", provider="own")
    world.join("c", 2, {"tier": "tin"}, region="west", zone="e2", provider="cloud")
    world.join("d", 9, taints=[{"key": "spot", "effect": "NoSchedule"}])
    world.apply(*objects)
    return world


def field(key, operator, *values):
    expression = {"key": key, "operator": operator, "values": list(values)}
    return {"fieldSelector": {"matchExpressions": [expression]}}


def terms(*clusters):
    return [{"affinityName": name, **only(name)} for name in clusters]


def spread(by, least=1, most=0):
    key = "spreadByLabel" if by == "tier" else "spreadByField"
    return {"spreadConstraints": [{key: by, "minGroups": least, "maxGroups": most}]}


def divided(scheduling, **placement):
    return {"replicaScheduling": scheduling, **placement}


COPIES = {"replicaScheduling": {"replicaSchedulingType": "Duplicated"}}
GOLD = {"labelSelector": {"matchLabels": {"tier": "gold"}}}
OVERFLOW = {"clusterAffinities": [terms("c")[0] | {"overflowAffinities": terms("b", "a")}]}
TWO_TASKS = b.vcjob(b.task("ps", 1, 8), b.task("worker", 3, 8), name="job")
PLACES = {
    "no word on replicas": ({}, job(pods=2), "cc"),
    "no word on replicas divides nothing": ({}, job(pods=5), ""),
    "a spread makes no copies": (spread("cluster", 2, 2), job(pods=3), "bbb"),
    "nor of what can't be divided": (divided(DYNAMIC, **spread("zone", 2)), TWO_TASKS, "aaaa"),
    "whole, where there is a weight": (divided(weighted(b=1)), job(pods=2, minSuccess=1), "bb"),
    "Duplicated": (COPIES, job(pods=2), "aabbcc"),
    "Duplicated, all or none": (COPIES, job(pods=3), ""),
    "Duplicated to two": (COPIES | spread("cluster", 2, 2), job(pods=3), "aaabbb"),
    "Duplicated keeps a HyperJob's children single": (COPIES, gang(), "cc"),
    "labels": (COPIES | {"clusterAffinity": GOLD}, job(), "ab"),
    "exclude wins": (COPIES | {"clusterAffinity": only("a", "b") | {"exclude": ["a"]}}, job(), "b"),
    "region": (COPIES | {"clusterAffinity": field("region", "In", "west")}, job(), "c"),
    "zone NotIn": (COPIES | {"clusterAffinity": field("zone", "NotIn", "e2")}, job(), "a"),
    "all parts": (COPIES | {"clusterAffinity": GOLD | field("zone", "In", "e2")}, job(), "b"),
    "toleration": (
        COPIES | {"clusterTolerations": [{"key": "spot", "operator": "Exists"}]},
        job(),
        "abcd",
    ),
    "the first term": ({"clusterAffinities": terms("a", "c")}, gang(), "aa"),
    "the first term that holds all": ({"clusterAffinities": terms("c", "a")}, gang(pods=2), "aaaa"),
    "terms don't add up": ({"clusterAffinities": terms("c", "b")}, gang(pods=2), ""),
    "overflow of pods": (divided(AGGREGATED, **OVERFLOW), job(pods=6), "abbbcc"),
    "overflow of children": (divided(AGGREGATED, **OVERFLOW), gang(children=3), "bcc"),
    "equal weights": (divided({}), job(pods=6), "aabbcc"),
    "static weights ignore room": (divided(weighted(a=1, c=3)), job(pods=4), ""),
    "Aggregated": (divided(AGGREGATED), job(pods=5), "aaabb"),
    "Aggregated in one": (divided(AGGREGATED, **spread("cluster", 1, 1)), job(pods=5), ""),
    "dynamic in one region": (divided(DYNAMIC, **spread("region", 1, 1)), job(pods=5), "aaabb"),
    "two tasks are not divided": (divided(DYNAMIC), TWO_TASKS, "aaaa"),
    "static weights on children": (divided(weighted(a=3, c=1)), gang(children=4), "aaac"),
    "dynamic weights on children": (divided(DYNAMIC), gang(children=4), "aabc"),
    "children over clusters": (spread("cluster", 3), gang(children=3), "abc"),
    "children over regions": (spread("region", 2), gang(), "bc"),
    "children over zones": (spread("zone", 2), gang(), "ac"),
    "children over providers": (spread("provider", 2), gang(), "bc"),
    "children over a label": (spread("tier", 2), gang(), "bc"),
    "children in one zone": (spread("zone", 1, 1), gang(children=5), "bbbcc"),
    "too few regions": (spread("region", 3), gang(children=3), ""),
    "a split over regions": (spread("region", 2), b.auto(3), "aac"),
}


@pytest.mark.parametrize(("placement", "workload", "pods"), PLACES.values(), ids=PLACES)
def test_where_a_policy_puts_a_job(placement, workload, pods):
    world = fleet(policy(**placement), workload)
    assert "".join(name * count for name, count in sorted(world.running().items())) == pods
    assert pods or not world.placement().children


@pytest.mark.parametrize(
    "selector", [selecting(registry.HYPERJOB, name="job"), selecting(name="job-g-0")]
)
def test_a_policy_on_the_hyperjob_or_its_child_narrows_cluster_names(selector):
    workload = b.hyperjob(b.part(clusterNames=["a", "c"]), name="job")
    assert fleet(policy(selector=selector, clusterAffinity=GOLD), workload).running() == {"a": 1}


FINITE = kinds.tfjob, kinds.mpijob, kinds.batch_job, kinds.jobset, kinds.ray_job
SERVING = kinds.ray_cluster, kinds.leader_worker_set, kinds.pod_clique_set


@pytest.mark.parametrize("make", FINITE + SERVING)
def test_only_what_never_completes_is_copied_by_default(make):
    selector = selecting(registry.kind_of(make()))
    world = kinds.KindWorld(policy(selector=selector), make(), a=1, b=1)
    assert len(world.running()) == (2 if make in SERVING else 1)


def test_copies_that_run_stay_when_the_policy_would_make_none():
    world = World(policy(**COPIES), job(), a=1, b=1)
    world.put(policy())
    world.restart()
    world.wait(3600)
    assert (world.running(), len(world.runs())) == ({"a": 1, "b": 1}, 2)
    world.finish()
    assert world.phase() == "Completed"


def test_suspended_dispatching_holds_back_new_work_only():
    world = World(policy(), job("old"), a=2)
    world.apply(policy(spec={"suspension": {"dispatching": True}}), job())
    assert (world.running("old"), world.running()) == ({"a": 1}, {})
    assert world.reasons() == {"a": ("PropagationPolicy policy suspends dispatching to it", False)}
    world.apply(policy())
    assert world.running() == {"a": 1}


def test_a_suspended_cluster_gets_its_copy_later():
    paused = policy(spec={"suspension": {"dispatchingOnClusters": only("b")}}, **COPIES)
    world = World(paused, job(), a=1, b=1)
    assert world.running() == {"a": 1}
    world.apply(policy(**COPIES))
    assert (world.running(), len(world.runs())) == ({"a": 1, "b": 1}, 2)


def test_a_job_waits_for_the_overrides_that_its_policy_names():
    world = World(policy(spec={"dependentOverrides": ["patch"]}), job(), a=1)
    assert world.reasons()["a"][0].endswith("waits for the override policy patch")
    world.apply(b.override(labelsOverrider=[{"operator": "add", "value": {"x": "y"}}]))
    assert world.manifests()["a"]["metadata"]["labels"]["x"] == "y"


def test_case_a_policy_drops_a_cluster_while_a_job_runs_there():
    world = World(policy(clusterAffinity=only("a")), gang(), a=2, b=2)
    world.finish(child="job-g-0")
    before = world.placement()
    world.apply(policy(clusterAffinity=only("b")))
    assert (world.placement(), world.running()) == (before, {"a": 1})


def test_each_child_shows_a_derived_policy():
    world = World(
        b.hyperjob(b.part(pods=3, split="auto", clusterNames=["a", "b"]), name="job"), a=2, b=2
    )
    job = world.state.workloads[world.uids["job"]], world.placement()
    derived = [policy_named(name, *job) for name in policy_names(*job)]
    assert not any(policy_named(name, *job) for name in ("job-g-2", "job-g-01", "g-0", "job-h-0"))
    assert [p["metadata"]["name"] for p in derived] == ["job-g-0", "job-g-1"]
    assert derived[1]["spec"]["resourceSelectors"] == [selecting(name="job-g-1")]
    assert derived[1]["spec"]["placement"]["clusterAffinity"] == only("a", "b")


@pytest.mark.parametrize("path", reference_files("manifests/policy/*.yaml"))
def test_a_job_runs_or_says_why_beside_upstreams_policies(path):
    world = World(
        *(document.object for document in load([path]).documents), job(), member1=1, member2=1
    )
    assert world.running() or world.reasons()


def test_one_cluster_for_vcjobs_keeps_each_child_whole_and_not_all_children_together():
    whole = b.policy(replicaScheduling=b.AGGREGATED, **spread("cluster", 1, 1))
    assert World(whole, b.gang(), a=1, b=1).running() == {"a": 1, "b": 1}


@pytest.mark.parametrize("scheduling", [{"replicaScheduling": b.weighted(a=1, b=1)}, COPIES])
def test_a_part_that_must_move_avoids_the_cluster_of_a_finished_one(scheduling):
    world = World(b.policy(**scheduling), b.job(pods=2), a=4, b=4)
    world.finish(child="job")
    world.configure("b", draining=True)
    assert "has run its own part" in world.reasons()["a"][0]
    world.configure("b")
    world.finish()
    assert world.phase() == "Completed"


def test_a_job_with_min_success_is_not_divided():
    divided = b.policy(replicaScheduling=b.weighted(a=1, b=1))
    assert World(divided, b.job(pods=4, minSuccess=3), a=4, b=4).running() == {"a": 4}


def test_a_job_that_is_scaled_to_zero_has_not_completed():
    world = World(b.gang(), a=2)
    world.apply(b.gang(children=0))
    assert (world.phase(), world.why()["message"]) == ("Pending", "is scaled to zero")
    world.apply(b.gang())
    assert world.running() == {"a": 2}
