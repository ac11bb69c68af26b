"""Tests the work that the planner does for gangs that are hard to place."""

import pytest

from hyperfed.fleet import Fleet
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed_hub.dryrun.plan import state_of
from hyperfed_hub.placement.budget import DEFAULT_LIMIT, Budget
from hyperfed_hub.placement.missing import find_requests
from hyperfed_hub.placement.open_groups import layouts
from hyperfed_hub.placement.planner import plan
from tests.hub import builders as b
from tests.hub.world import World


def task(name, pods, gpus, millicpus=1000):
    requests = {"cpu": f"{millicpus}m"} | ({b.GPU: gpus} if gpus else {})
    return b.task(name, pods, pod=b.asking(requests))


def gang(sizes, splits=()):
    """Children of these many 8-GPU pods, no two alike, and automatic splits with a master."""
    fixed = [
        b.group(task("w", pods, 8, 8000 + n), name=f"g{n}", replicas=1)
        for n, pods in enumerate(sizes)
    ]
    auto = [
        b.group(task("m", 1, 0), task("w", pods, 8), name=f"a{n}", splitPolicy={"mode": "auto"})
        for n, pods in enumerate(splits)
    ]
    return b.hyperjob(*fixed, *auto)


def planner(obj, nodes, gpus=8):
    """Returns a function that plans `obj` on a budget, in clusters of these many nodes."""
    has = {"cpu": 96, b.GPU: gpus}
    clusters = [
        {"name": f"c{c}", "nodes": [{"resources": has, "used": {"cpu": f"{n}m"}} for n in range(k)]}
        for c, k in enumerate(nodes)
    ]
    return planner_in(clusters, obj)


def planner_in(clusters, obj):
    state = state_of(Fleet.model_validate({"clusters": clusters}))
    obj = check(obj)[0]
    obj["metadata"] |= {"uid": "1", "generation": 1}
    state.put_workload(workload := read_workload(obj, 0))
    [request] = find_requests(workload, state.placement(workload), state.catalog, state.members)
    free = {name: member.free_capacity() for name, member in state.members.items()}
    return lambda budget: plan(request, free, state.catalog.clusters, budget=budget)


@pytest.mark.parametrize(
    ("obj", "nodes", "gpus"),
    [
        pytest.param(gang([4] * 12, [40] * 4), [64] * 3, 8, id="too few GPUs with the splits"),
        pytest.param(gang([4] * 12, [40] * 4), [64] * 3, 12, id="GPUs stranded on each node"),
        pytest.param(gang([10] * 19), [64] * 3, 8, id="nodes stranded in each cluster"),
    ],
)
def test_counting_refuses_a_gang_without_a_search(obj, nodes, gpus):
    budget = Budget()
    assert planner(obj, nodes, gpus)(budget) is None
    assert not budget.ran_out
    assert budget.left == DEFAULT_LIMIT
    assert budget.spent < DEFAULT_LIMIT / 10


# No cluster of 11 nodes takes more than two of these, though the counts say that they fit.
UNPACKABLE = gang([4] * 8 + [5] * 9), [11] * 8


def test_a_gang_that_cant_be_packed_runs_out_within_its_budget():
    attempt, greedy, full = planner(*UNPACKABLE), Budget(0), Budget()
    assert attempt(greedy) is attempt(full) is None
    assert full.ran_out
    assert greedy.spent < full.spent < greedy.spent + DEFAULT_LIMIT


def test_calls_that_share_a_budget_share_its_limit():
    attempt, greedy, shared = planner(*UNPACKABLE), Budget(0), Budget()
    attempt(greedy)
    for _ in range(5):
        attempt(shared)
    assert shared.spent < 5 * greedy.spent + 1.1 * DEFAULT_LIMIT


def test_the_greedy_descent_needs_no_budget():
    budget = Budget(0)
    assert planner(gang([4] * 8, [40] * 4), [64] * 3)(budget)


def test_a_larger_budget_finds_what_a_smaller_one_ran_out_on():
    attempt, small = planner(gang([4, 4, 3, 3, 3, 3]), [10, 10]), Budget(0)
    assert attempt(small) is None
    assert small.ran_out
    assert attempt(Budget())


def test_a_search_that_ends_has_not_run_out():
    budget = Budget()
    assert planner(gang([4, 4, 5, 5, 5]), [11, 12])(budget) is None
    assert budget.left < DEFAULT_LIMIT
    assert not budget.ran_out


def test_leaves_that_leave_the_same_room_lay_out_open_groups_once(monkeypatch):
    laid_out, moves = [], layouts.Layout.moves
    monkeypatch.setattr(layouts.Layout, "moves", lambda self: laid_out.append(1) or moves(self))
    # Any 3 of the 6 clusters take the fixed children, which leaves 24 nodes for the split.
    obj = b.annotated(gang([1, 1, 1], [30]), spread="Distinct")
    budget = Budget(10 * DEFAULT_LIMIT)
    assert planner(obj, [8] * 6)(budget) is None
    assert not budget.ran_out
    assert len(laid_out) == 20


def test_each_network_costs_only_its_own_clusters():
    spent = []
    for networks in (20, 80):
        nodes = [{"resources": {b.GPU: 8, "cpu": 96}}]
        clusters = [
            {"name": f"c{n}", "network": f"n{n // 2}", "nodes": nodes} for n in range(2 * networks)
        ]
        budget = Budget()
        assert planner_in(clusters, b.gang(children=3, plugins={"pytorch": []}))(budget) is None
        assert not budget.ran_out
        spent.append(budget.spent)
    assert spent[1] < 5 * spent[0]


def test_a_split_may_take_each_task_where_overrides_make_it_cheapest():
    """Whole, it needs 9 CPUs or more. With the master in a and two workers in b it needs 6."""

    def cpus(cluster, position, amount):
        path = f"/spec/tasks/{position}/template/spec/containers/0/resources/limits/cpu"
        patch = [{"path": path, "operator": "replace", "value": amount}]
        child = b.selecting(name="job-g-0")
        return b.override(cluster, b.only(cluster), child, plaintext=patch)

    split = b.group(task("m", 1, 0), task("w", 3, 8), name="g", splitPolicy={"mode": "auto"})
    world = World(
        cpus("a", 1, 3),
        cpus("b", 0, 6),
        b.hyperjob(split, b.group(b.task(gpus=0), b.task("t", gpus=0), name="x"), name="job"),
        a=[b.node(8, {"cpu": 4})],
        b=[b.node(16, {"cpu": 2})],
    )
    assert world.running() == {"a": 6, "b": 2}


def test_leaves_with_equal_room_for_each_task_differ_in_room_for_both():
    """Only with the 3 CPUs in c1, and the two others in c0, does c1 fit a master and a worker."""
    fixed = [b.group(task("w", 1, 0, n * 1000), name=f"g{i}") for i, n in enumerate((3, 1, 1))]
    tasks = task("m", 1, 0, 3000), task("w", 2, 8, 4000)
    split = b.group(*tasks, name="a", splitPolicy={"mode": "auto"})
    clusters = [
        {"name": name, "nodes": [{"resources": {"cpu": cpus, b.GPU: 8}}]}
        for name, cpus in (("c0", 6), ("c1", 10))
    ]
    assert planner_in(clusters, b.hyperjob(*fixed, split))(Budget())
