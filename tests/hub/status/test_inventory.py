"""GPUs are counted by type as physical cards, and nodes are listed in steps."""

from dataclasses import replace

import pytest

from hyperfed import selectors
from hyperfed.fleet import Fleet
from hyperfed.pods import Taint
from hyperfed_hub.dryrun.plan import state_of
from hyperfed_hub.scheduler.scheduler import HOLD_AFTER, Scheduler
from hyperfed_hub.status import gpu_inventory
from hyperfed_hub.status.cluster_status import cluster_status
from hyperfed_hub.status.gpu_inventory import GpuInventory
from hyperfed_hub.status.node_list import NodeFilter, nodes_after
from tests.hub import builders as b
from tests.hub.placement.test_gpu_types import A100, H100, PRODUCT, typed
from tests.hub.world import World


def counts(scheduler, inventory=None):
    rows = (inventory or GpuInventory(scheduler)).by_cluster(scheduler.now)
    return {
        (row["type"] or row["resource"], row["cluster"]): (
            *(row[name] for name in ("total", "free", "used", "unhealthy")),
            tuple(row["largestGang"].values()),
        )
        for own in rows
        for row in own
    }


def test_gpus_are_free_used_or_unhealthy():
    pressed = replace(H100, taints=(Taint("node.kubernetes.io/disk-pressure"),))
    short = b.node(7, labels=H100.labels | {"nvidia.com/gpu.count": "8"})
    sick = [replace(H100, ready=False), replace(H100, unschedulable=True), pressed]
    world = World(a=[H100] * 3 + sick + [short, A100, b.node(0)], b=[b.node(0, {"amd.com/gpu": 4})])
    world.apply(typed(b.job(gpus=8), "H100"), typed(b.job("small", gpus=2), "A100"))
    assert counts(world.scheduler) == {
        ("A100-80GB", "a"): (8, 6, 2, 0, (0, 0)),
        ("H100", "a"): (56, 23, 8, 25, (2, 16)),
        ("amd.com/gpu", "b"): (4, 4, 0, 0, (1, 4)),
    }


def test_no_gang_could_start_on_what_is_reserved_cordoned_or_silent():
    world = World(b.job("old"), b.job("large", 3), a=[H100] * 3)
    world.join("b", [A100], unschedulable=True)
    inventory = GpuInventory(world.scheduler)
    assert counts(world.scheduler, inventory)["H100", "a"] == (24, 16, 8, 0, (2, 16))
    assert counts(world.scheduler, inventory)["A100-80GB", "b"] == (8, 0, 0, 8, (0, 0))
    world.wait(HOLD_AFTER)
    assert counts(world.scheduler, inventory)["H100", "a"] == (24, 16, 8, 0, (0, 0))
    world.disconnect("b")
    assert counts(world.scheduler, inventory)["A100-80GB", "b"] == (8, 0, 0, 8, (0, 0))


def test_a_cordoned_cluster_has_nothing_free_and_its_jobs_keep_their_gpus():
    world = World(b.job(), a=[H100] * 3)
    inventory = GpuInventory(world.scheduler)
    for cordoned, expected in ((True, (24, 0, 8, 16, (0, 0))), (False, (24, 16, 8, 0, (2, 16)))):
        world.configure("a", unschedulable=cordoned)
        assert counts(world.scheduler, inventory)["H100", "a"] == expected
        resources = cluster_status(world.state.members["a"], {}, 0)["resources"]
        assert resources[b.GPU] == {"total": "24", "free": str(expected[1])}


def test_an_autoscaler_s_gpus_are_counted_apart():
    world = World()
    pool = {"maxNodes": 3, "resources": {b.GPU: 8}, "labels": H100.labels}
    world.join("a", [H100], autoscaling=[pool])
    [[row]] = GpuInventory(world.scheduler).by_cluster(world.now)
    assert (row["total"], row["autoscalable"], row["largestGang"]["nodes"]) == (8, 16, 1)


def test_only_a_changed_cluster_is_counted_again(monkeypatch):
    world, counted = World(a=[H100], b=[A100]), []
    inventory = GpuInventory(world.scheduler)
    counts(world.scheduler, inventory)
    monkeypatch.setattr(gpu_inventory, "gpu_rows", lambda m, _: counted.append(m.spec.name) or [])
    world.occupy("b", 1)
    counts(world.scheduler, inventory)
    assert counted == ["b"]


@pytest.mark.parametrize(
    "group",
    [
        {"sharing": {"scheme": "time-slicing", "replicas": 4}},
        {"sharing": {"scheme": "mig-single", "profiles": {"1g.10gb": 7}}},
        {"sharing": {"scheme": "hami"}},
        {"sharing": {"scheme": "volcano-vgpu"}},
    ],
)
def test_gpus_that_are_handed_out_in_other_ways_count_as_physical_ones(group):
    own = {
        "count": 2,
        "resources": {"cpu": 8, b.GPU: 2},
        "labels": {PRODUCT: "NVIDIA-H100-80GB-HBM3"},
    }
    state = state_of(Fleet.model_validate({"clusters": [{"name": "a", "nodes": [own | group]}]}))
    assert counts(Scheduler(state)) == {("H100", "a"): (4, 4, 0, 0, (2, 4))}
    rows = [row for _, row in nodes_after(state.members, NodeFilter(), ("", ""))]
    assert [(row["gpus"], row["freeGpus"]) for row in rows] == [(2, 2)] * 2
    assert all("/" in name or name in ("cpu", "pods") for name in rows[0]["resources"])


def test_nodes_are_listed_from_any_position_and_filtered():
    world = World(typed(b.job(gpus=3)), b=[A100, H100], a=[A100, b.node(0)])

    def names(after=("", ""), **wanted):
        found = nodes_after(world.state.members, NodeFilter(**wanted), after)
        return [row["name"] for _, row in found if row]

    assert names() == ["a-0", "a-1", "b-0", "b-1"]
    assert names(("a", "a-0")) == ["a-1", "b-0", "b-1"]
    assert names(cluster="b") == ["b-0", "b-1"]
    assert names(names={"a-1"}) == ["a-1"]
    assert names(selector=selectors.from_labels(A100.labels)) == ["a-0", "b-0"]
    [(_, row)] = nodes_after(world.state.members, NodeFilter(), ("b", "b-0"))
    assert (row["gpuType"], row["gpus"], row["freeGpus"], row["status"]) == ("H100", 8, 5, "Ready")
