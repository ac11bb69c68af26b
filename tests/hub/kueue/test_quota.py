"""A member's Kueue quota limits what the hub places there, flavor by flavor."""

import random
from collections import Counter

import pytest

from hyperfed.kinds.podsets import Ref
from hyperfed.kueue import fixtures
from hyperfed.pods import Taint
from hyperfed_hub.cache.kueue_quota import KueueQuota
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.model.kueue import setup_of
from hyperfed_sandbox.standin.kueue.quota import build_tree
from tests.hub import builders as b
from tests.hub import kinds as k
from tests.hub.builders import GPU, node
from tests.hub.kueue.world import KueueWorld, cluster_queue

FLAVORS = [{"name": name, "nodeLabels": {"pool": name}} for name in ("h100", "a100")]
POOLS = [node(labels={"pool": "h100"}), node(labels={"pool": "a100"})]


def job(name="job", gpus=4, **fields):
    return k.batch_job(name, parallelism=gpus, **fields)


def test_over_the_quota_it_waits_with_numbers_and_starts_when_quota_frees():
    world = KueueWorld()
    world.add_kueue("a", 4)
    world.tenants_use("a", 6)
    world.apply(job())
    assert world.reasons()["a"] == (
        f"needs 4 {GPU} of flavor default from ClusterQueue team, "
        "which uses 6 of its 8 and has 2 available",
        False,
    )
    world.tenants_use("a", 4)
    assert world.running() == {"a": 4}


def test_over_the_quota_it_goes_elsewhere():
    world = KueueWorld(b=8)
    world.add_kueue("a", 2)
    world.apply(job("small"), job(gpus=9))
    assert (world.running("small"), world.running()) == ({"a": 4}, {"b": 9})


def test_a_job_larger_than_the_quota_never_fits_until_that_is_raised():
    world = KueueWorld()
    member = world.add_kueue("a", 4)
    world.apply(k.pytorchjob(workers=8))
    assert world.why()["never"]
    assert f"needs 9 {GPU} of flavor default" in world.reasons()["a"][0]
    member.set_up(cluster_queue(9))
    world.settle()
    assert world.running() == {"a": 9}


@pytest.mark.parametrize("step", ["admits", "binds"])
def test_what_the_hub_has_just_placed_counts_once(step):
    world = KueueWorld()
    setattr(world.add_kueue("a", 4), step, False)
    world.apply(job("first"))
    world.restart()
    world.apply(job("second"), job("third", 1))
    assert [len(world.runs(name)) for name in ("first", "second", "third")] == [1, 1, 0]


def test_a_plan_counts_the_quota_of_the_jobs_before_it():
    world = KueueWorld()
    world.add_kueue("a", 4)
    objects = [world.checked(job(name)) for name in ("x", "y", "z")]
    assert [p.placed for p in preview(world.scheduler, objects, world.now)] == [True, True, False]


@pytest.mark.parametrize(
    ("own", "other", "used", "most"),
    [
        ({}, {}, 0, 16),
        ({}, {}, 5, 11),
        ({"borrowingLimit": 2}, {}, 0, 10),
        ({}, {"lendingLimit": 3}, 4, 11),
    ],
)
def test_it_borrows_what_its_cohort_lends(own, other, used, most):
    world = KueueWorld()
    lender = cluster_queue(name="other", cohort="all", localQueues=[], **other)
    world.add_kueue("a", 4, cluster_queue(cohort="all", **own), lender)
    world.tenants_use("a", used, "other")
    world.apply(job("large", most + 1))
    assert f"has {most} available with cohort all" in world.reasons("large")["a"][0]
    world.apply(job(gpus=most))
    assert world.running() == {"a": most}


def test_a_change_of_usage_is_no_event_for_the_caches():
    world = KueueWorld()
    world.add_kueue("a", 4)
    world.apply(job("waits", 9))
    rules = world.state.changelog.rules.count
    world.apply(job())
    world.tenants_use("a", 3)
    world.finish()
    assert world.state.changelog.rules.count == rules


def test_a_stopped_queue_is_a_wait_and_not_a_never():
    world = KueueWorld()
    member = world.add_kueue("a", 1)
    member.edit("ClusterQueue", "team", stopPolicy="Hold")
    world.apply(job())
    assert world.reasons()["a"] == ("its ClusterQueue team is stopped (stopPolicy Hold)", False)
    member.edit("ClusterQueue", "team", stopPolicy="None")
    world.settle()
    assert world.running() == {"a": 4}


def test_the_quota_of_two_flavors_does_not_add_up():
    world = KueueWorld()
    world.add_kueue("a", POOLS, cluster_queue({"h100": 4, "a100": 5}), resourceFlavors=FLAVORS)
    world.apply(job("large", 6), job(gpus=5), job("small"))
    assert (world.flavors(), world.flavors("small")) == ({"a100"}, {"h100"})
    assert all(f"of flavor {name}" in world.reasons("large")["a"][0] for name in ("h100", "a100"))


@pytest.mark.parametrize("second", [{"pool": "a100"}, {"other-key": "a100"}, {}])
def test_kueue_is_kept_from_a_flavor_that_has_quota_and_no_free_nodes(second):
    world, flavors = KueueWorld(), [FLAVORS[0], {"name": "a100", "nodeLabels": second}]
    nodes = [POOLS[0], node(labels=second)]
    world.add_kueue("a", nodes, cluster_queue({"h100": 8, "a100": 8}), resourceFlavors=flavors)
    world.occupy("a", 6, nodes=1)
    world.apply(job())
    assert (world.flavors(), world.running()) == ({"a100"}, {"a": 4})


def test_a_gpu_type_decides_the_flavor_even_by_another_label():
    world = KueueWorld()
    nodes = [node(labels={"pool": t.lower(), "hyperfed.io/gpu-type": t}) for t in ("H100", "A100")]
    world.add_kueue("a", nodes, cluster_queue({"h100": 8, "a100": 8}), resourceFlavors=FLAVORS)
    world.tenants_use("a", 3, flavor="a100")
    world.apply(*(b.annotated(job(name), gpu_types="A100,H100") for name in ("job", "next")))
    assert (world.flavors(), world.flavors("next")) == ({"a100"}, {"h100"})


def test_a_flavors_tolerations_open_its_tainted_nodes():
    world = KueueWorld()
    flavor = {"name": "default", "tolerations": [{"key": "gpu", "operator": "Exists"}]}
    nodes = [node(taints=(Taint("gpu"),))]
    world.add_kueue("a", nodes, resourceFlavors=[flavor]).admits = False
    world.apply(job("first"))
    world.apply(job())
    world.members["a"].admits = True
    world.settle()
    assert (world.running("first"), world.running()) == ({"a": 4}, {"a": 4})


def test_the_hub_preempts_for_the_members_quota():
    world = KueueWorld(b.priority_class("high", 10))
    world.add_kueue("a", 4)
    world.apply(job("old"), job("new"))
    world.apply(b.with_metadata(job(), labels={"kueue.x-k8s.io/priority-class": "high"}))
    assert world.running() == {"a": 4}
    assert sum(bool(world.running(name)) for name in ("old", "new")) == 1


def test_quota_is_kept_for_a_starved_job():
    world = KueueWorld()
    world.add_kueue("a", 4)
    world.apply(job("running"), job(gpus=8))
    world.wait(601)
    world.apply(job("small", 1))
    assert world.runs("small") == []
    world.finish("running")
    assert world.running() == {"a": 8}


def test_growth_needs_quota_too():
    world = KueueWorld()
    world.add_kueue("a", 4)
    world.apply(job())
    world.apply(job(gpus=9))
    assert "can't grow" in world.why()["message"]
    assert f"needs 5 {GPU}" in world.reasons()["a"][0]


def _random_holder(rng, name, field, parents):
    limits = {key: rng.randint(0, 6) for key in ("borrowingLimit", "lendingLimit")}
    parent = rng.choice([*parents, None])
    given = {key: n for key, n in limits.items() if parent and rng.random() < 0.5}
    resources = [{"name": GPU, "nominalQuota": rng.randint(0, 8), **given}]
    spec = {"resourceGroups": [{"flavors": [{"name": "f", "resources": resources}]}], field: parent}
    return {"metadata": {"name": name}, "spec": spec}


def test_what_is_available_agrees_with_the_stand_in_on_random_cohort_trees():
    rng = random.Random(1)
    for _ in range(300):
        cohorts = {}
        for name in "xyz":
            cohorts[name] = _random_holder(rng, name, "parentName", cohorts)
        queues = {n: _random_holder(rng, n, "cohortName", [*cohorts, "implicit"]) for n in "abcde"}
        contents = {Ref(fixtures.INSTALLATION, "", ""): ""} | {
            Ref(kind, "", name): fixtures.content_of(kind, obj)
            for kind, objects in (("Cohort", cohorts), ("ClusterQueue", queues))
            for name, obj in objects.items()
        }
        quota = KueueQuota(setup_of(dict.fromkeys(contents, ""), contents))
        tree, key = build_tree(queues, cohorts, ()), ("f", GPU)
        for name in queues:
            used, freed = rng.randint(0, 7) * 1000, rng.randint(0, 3) * 1000
            quota = quota.charged([(name, key, used + freed), (name, key, -freed)])
            tree[name].usage = Counter({key: used})
        ours = [quota.available(("ClusterQueue", name), key) for name in queues]
        assert ours == [tree[name].available(key) for name in queues]


def test_a_cycle_of_cohorts_is_no_endless_loop():
    contents = {Ref("Cohort", "", a): f'{{"parent":"{z}"}}' for a, z in ("xy", "yx", "zz")}
    contents[Ref(fixtures.INSTALLATION, "", "")] = ""
    quota = KueueQuota(setup_of(dict.fromkeys(contents, ""), contents))
    assert [quota.available(("Cohort", name), ("f", GPU)) for name in "xyz"] == [0, 0, 0]
