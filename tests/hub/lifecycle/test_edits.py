"""Tests edits of running workloads, and the validation that refuses some writes."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed_hub.lifecycle.validation import ChildNames, review_edit, review_together
from hyperfed_hub.policy.catalog import Catalog, ref_of
from tests.hub import builders as b
from tests.hub.builders import annotated, auto, gang, hyperjob, job, part
from tests.hub.world import World

SCALINGS = {
    "more pods": (job(pods=2), job(pods=4), {"a": 4}),
    "fewer pods": (job(pods=4), job(pods=1), {"a": 1}),
    "more pods than its cluster has": (job(pods=4), job(pods=5), {"a": 4}),
    "more children": (gang(children=4), gang(children=5), {"a": 4, "b": 1}),
    "fewer children": (gang(children=4), gang(children=1), {"a": 1}),
    "a static total": (gang(pods=3, split="static"), gang(pods=4, split="static"), {"a": 4}),
    "auto, in place": (auto(5), auto(7), {"a": 4, "b": 3}),
    "auto, to one more cluster": (auto(4), auto(6), {"a": 4, "b": 2}),
    "auto, to one cluster fewer": (auto(6), auto(3), {"a": 3}),
    "auto, within maxDomains": (auto(4, maxDomains=1), auto(6, maxDomains=1), {"a": 4}),
}


@pytest.mark.parametrize(("before", "after", "expected"), SCALINGS.values(), ids=SCALINGS)
def test_scaling_restarts_nothing(before, after, expected):
    world = World(before, a=4)
    world.join("b", 3)
    world.apply(after)
    assert world.running() == expected
    assert len({child for child, _ in world.runs()}) == len(world.runs())


@pytest.mark.parametrize(
    ("scheduling", "sizes"),
    [
        (b.weighted(a=2, b=1), {3: (2, 1), 6: (4, 2), 1: (1, 0)}),
        (b.DYNAMIC, {5: (3, 2), 10: (6, 4), 2: (1, 1)}),
        (b.AGGREGATED, {5: (5, 0), 8: (6, 2), 4: (4, 0)}),
    ],
    ids=["static", "dynamic", "aggregated"],
)
def test_a_divided_job_scales_in_place(scheduling, sizes):
    world = World(b.policy(replicaScheduling=scheduling), a=6, b=4)
    for pods, expected in sizes.items():
        world.apply(job(pods=pods))
        assert tuple(world.running().get(name, 0) for name in "ab") == expected
    assert len(world.runs()) == 2


def test_a_split_grows_only_once_its_dropped_child_is_gone():
    world = World(auto(4), a=3, b=1)
    world.members["b"].removes = False
    world.apply(auto(3))
    world.join("c", 1)
    world.apply(auto(4))
    assert len(world.attempts(child="job-g-1")) == 1
    world.members["b"].removes = True
    world.settle()
    assert sum(world.running().values()) == 4


def test_a_child_that_is_added_again_says_what_it_waits_for():
    world = World(gang(), a=3)
    world.members["a"].removes = False
    world.apply(gang(children=1))
    assert world.why() is None
    world.apply(gang())
    assert world.reasons() == {"a": ("is removing attempt 1 of job-g-1", False)}


def test_a_split_that_grows_stays_distinct():
    def workload(pods):
        groups = part("head", clusterNames=["a"]), part(pods=pods, split="auto")
        return annotated(hyperjob(*groups, name="job"), spread="Distinct")

    world = World(workload(2), a=4, b=2, c=1)
    world.apply(workload(3))
    assert world.running() == {"a": 1, "b": 2, "c": 1}


@pytest.mark.parametrize(
    "before", [gang(pods=2), gang(pods=4, split="static")], ids=["copies", "static"]
)
@pytest.mark.parametrize("pods", [1, 3, 4, 6])
def test_a_group_that_becomes_auto_gets_its_total(before, pods):
    world = World(before, a=6)
    world.apply(auto(pods))
    assert (world.running(), world.why()) == ({"a": pods}, None)


def test_the_waiting_parts_of_a_split_start_with_the_rest_of_their_gang():
    workload = hyperjob(part("head"), part(pods=3, split="auto"), name="job")
    world = World(workload, a=1, b=1, c=1, d=1)
    world.finish(child="job-g-0")
    world.apply(annotated(workload, suspend="true"), job("p"), job("q"))
    world.apply(workload)
    assert world.running() == {}
    world.finish("p")
    assert sum(world.running().values()) == 3


def test_a_split_whose_cluster_was_removed_stays_as_it_is():
    world = World(auto(4), a=3, b=1)
    world.delete("b")
    world.apply(auto(2))
    assert world.running() == {"a": 3}


def test_a_template_edit_replaces_only_unfinished_children():
    world = World(gang(), a=2)
    world.finish(child="job-g-0")
    world.apply(gang(gpus=4))
    assert world.runs() == [("job-g-0", 1), ("job-g-1", 1), ("job-g-1", 2)]


def problems(world, edit, restart=False):
    new = world.checked(edit)
    old, _ = world.objects[ref_of(new)]
    return list(review_edit(old, new, read_workload(new), world.placement(), restart=restart))


def test_a_template_edit_needs_leave_to_restart():
    world = World(gang(), a=2)
    [problem] = problems(world, gang(template={"maxRetry": 9}))
    assert problem.path == "spec.replicatedJobs[0].templateSpec.maxRetry"
    assert not problems(world, gang(gpus=4), restart=True)
    assert not problems(world, annotated(gang(gpus=4), restart_on_edit="true"))
    assert not problems(world, gang(children=3, pods=2, template={"priorityClassName": "high"}))
    assert not problems(World(gang()), gang(gpus=4))


def test_a_finished_workload_is_immutable():
    world = World(job(), a=1)
    world.finish()
    [problem] = problems(world, job(pods=2), restart=True)
    assert problem.path == "spec.tasks[0].replicas"
    assert not problems(world, b.with_metadata(job(), labels={"kept": "yes"}))


CLASHES = {
    "case a-b with c, a with b-c": (hyperjob(part("c"), name="a-b"), "HyperJob a-b"),
    "a plain job": (job("a-b-c-1"), "a-b-c-1"),
    "a plain job past the last child": (job("a-b-c-2"), None),
    "a number with a zero": (job("a-b-c-01"), None),
    "another namespace": (b.with_metadata(job("a-b-c-0"), namespace="other"), None),
}


@pytest.mark.parametrize(("first", "named"), CLASHES.values(), ids=CLASHES)
def test_two_workloads_may_not_give_a_child_one_name(first, named):
    objects = [check(obj)[0] for obj in (first, hyperjob(part("b-c", 2), name="a"))]
    found = [
        (i, named.lower() in p.message.lower()) for i, p in review_together(objects, Catalog())
    ]
    assert found == ([(1, True)] if named else [])


def test_a_removed_workload_frees_its_names():
    split, plain = (read_workload(check(obj)[0]) for obj in (auto(2), job("job-g-1")))
    names = ChildNames()
    names.add(split)
    assert list(names.clashes(plain))
    names.remove(split)
    assert not list(names.clashes(plain))


def test_case_a_name_too_long_for_its_pods_is_refused():
    with pytest.raises(InvalidError, match=r"\b42\b"):
        check(hyperjob(part("trainer", pods=128), name="x" * 55))
