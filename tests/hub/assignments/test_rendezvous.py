"""Tests the HyperJob plugins: what pods are told, where they may go, and their joint restart."""

import pytest

from hyperfed_hub.assignments.manifests import child_manifest
from tests.hub.builders import (
    GPU,
    annotated,
    asking,
    auto,
    gang,
    group,
    hyperjob,
    job,
    node,
    only,
    override,
    part,
    task,
)
from tests.hub.world import World

TORCH = {"pytorch": []}


def fleet(*objects, network="fabric", **clusters):
    world = World()
    for name, nodes in clusters.items():
        world.join(name, nodes, **({"network": network} if network else {}))
    world.apply(*objects)
    return world


def specs(world):
    children = sorted(world.placement().children.values(), key=lambda child: child.key)
    return [child_manifest(world.uids["job"], c, world.state.catalog)["spec"] for c in children]


def told(world, name):
    """A variable's value in each task of each child."""
    containers = [t["template"]["spec"]["containers"][0] for s in specs(world) for t in s["tasks"]]
    return [{v["name"]: v.get("value") for v in c["env"]}.get(name) for c in containers]


def attempts(world):
    return [id_.attempt for _, id_ in world.attempts()]


def test_unequal_children_get_ranks_without_gaps():
    split = group(task("chief", 1, 0), task(replicas=5, gpus=8), splitPolicy={"mode": "auto"})
    world = fleet(hyperjob(split, name="job", plugins={"env": []}), network="", a=3, b=2)
    assert told(world, "HYPERFED_RANK_OFFSET") == ["0", "1", "4"]
    assert told(world, "HYPERFED_WORLD_SIZE") == ["6"] * 3
    assert told(world, "HYPERFED_CHILD_INDEX") == ["0", "0", "1"]
    assert told(world, "HYPERFED_CHILD_COUNT") == ["2"] * 3
    assert told(world, "HYPERFED_CLUSTER") == ["a", "a", "b"]
    assert told(world, "PET_NNODES") == [None] * 3


def test_a_child_that_comes_later_finds_its_ranks_free():
    world = fleet(gang(children=3, pods=2, minAvailable=2, plugins={"env": []}), a=4)
    world.join("b", 2)
    assert told(world, "HYPERFED_RANK_OFFSET") == ["0", "2", "4"]
    assert told(world, "HYPERFED_WORLD_SIZE") == ["6"] * 3


def split_and_side():
    parts = part("big", pods=4, split="auto"), part("side", gpus=0)
    return hyperjob(*parts, name="job", minAvailable=1, plugins={"env": []})


def test_no_child_is_told_a_count_before_every_split_is_known():
    world = fleet(job("filler", 3), split_and_side(), a=2, b=3)
    assert world.runs() == []
    assert "all of big must fit before pods can be told" in world.why()["message"]
    world.delete("filler")
    assert told(world, "HYPERFED_CHILD_INDEX") == ["0", "1", "2"]
    assert told(world, "HYPERFED_CHILD_COUNT") == ["3"] * 3
    assert attempts(world) == [1, 1, 1]


@pytest.mark.parametrize(("spares", "count", "attempt"), [((2, 2), 3, 2), ((4,), 2, 1)])
def test_a_new_split_restarts_the_children_whose_numbers_it_changes(spares, count, attempt):
    workload = split_and_side()
    workload["spec"]["replicatedJobs"][1]["clusterNames"] = ["small"]
    world = fleet(workload, a=4, small=[node(0)])
    for position, nodes in enumerate(spares):
        world.join(f"spare-{position}", nodes)
    world.configure("a", draining=True)
    assert told(world, "HYPERFED_CHILD_INDEX") == [str(index) for index in range(count)]
    assert told(world, "HYPERFED_CHILD_COUNT") == [str(count)] * count
    assert [id_.attempt for _, id_ in world.attempts(child="job-side-0")] == [attempt]
    assert world.placement().gang.restarts == 0


def test_ranks_agree_when_an_override_resizes_a_child_that_comes_later():
    resize = {"path": "/spec/tasks/0/replicas", "operator": "replace", "value": 2}
    workload = gang(minAvailable=1, plugins={"env": []})
    world = fleet(override(target=only("b"), plaintext=[resize]), workload, a=1)
    world.join("b", 2)
    assert told(world, "HYPERFED_WORLD_SIZE") == ["3", "3"]
    assert world.running() == {"a": 1, "b": 2}


def test_all_pods_get_one_rendezvous():
    world = fleet(auto(5, plugins=TORCH), a=3, b=2)
    host = "job-g-0-worker-0.job-g-0.default.svc.cluster.local"
    assert told(world, "PET_RDZV_ENDPOINT") == [f"{host}:29400"] * 2
    assert told(world, "PET_NNODES") == ["5", "5"]
    assert told(world, "PET_NPROC_PER_NODE") == ["8", "8"]
    assert len(set(told(world, "PET_RDZV_ID"))) == 1
    assert [conf.partition("is_host=")[2] for conf in told(world, "PET_RDZV_CONF")] == ["", "0"]


@pytest.mark.parametrize("device", ["nvidia.com/hostdev", "example.com/fabric-a"])
def test_a_network_device_sizes_neither_the_processes_nor_the_split(device):
    worker = task(replicas=1, pod=asking({GPU: 8, device: 1}))
    split = group(worker, splitPolicy={"mode": "auto", "accelerators": 16})
    nodes = [node(resources={device: 8})] * 2
    world = fleet(hyperjob(split, name="job", plugins=TORCH), a=nodes)
    assert (told(world, "PET_NPROC_PER_NODE"), world.running()) == (["8"], {"a": 2})


def test_a_pod_behind_another_name_is_told_to_host():
    world = fleet(a=3, b=2)
    world.configure("a", network="fabric", podAddress="{pod}.{cluster}.{namespace}.example")
    world.apply(auto(5, plugins={"pytorch": ["--port", "1234"]}))
    assert told(world, "PET_RDZV_ENDPOINT") == ["job-g-0-worker-0.a.default.example:1234"] * 2
    assert [conf[-1] for conf in told(world, "PET_RDZV_CONF")] == ["1", "0"]


def test_the_users_variables_stay_and_other_tasks_keep_out():
    worker = task()
    worker["template"]["spec"]["containers"][0]["env"] = [{"name": "PET_NNODES", "value": "1:2"}]
    both = group(task("board", 1, 0), worker)
    world = fleet(hyperjob(both, name="job", plugins={"pytorch": ["--tasks=worker"]}), a=1)
    assert told(world, "PET_NNODES") == [None, "1:2"]
    assert told(world, "WORLD_SIZE") == [None, "2"]
    assert told(world, "MASTER_ADDR")[1].startswith("job-trainer-0-worker-0.")


def test_it_takes_over_from_the_childs_plugins():
    own = {"pytorch": [], "env": [], "svc": ["--disable-network-policy=false"]}
    world = fleet(gang(template={"plugins": own}, plugins=TORCH), a=1, b=1)
    flags = ["--publish-not-ready-addresses=true", "--disable-network-policy=true"]
    assert [spec["plugins"] for spec in specs(world)] == [{"env": [], "svc": flags}] * 2


@pytest.mark.parametrize("job", [auto(4, plugins=TORCH), gang(pods=2, plugins=TORCH)])
def test_it_spreads_only_within_a_network(job):
    world = fleet(job, network="", a=2, b=2)
    world.join("c", 2, network="other")
    world.configure("a", network="fabric")
    assert world.running() == {}
    assert "aren't declared to be in one network" in world.why()["message"]
    assert "a (fabric)" in world.why()["message"]
    world.configure("b", network="other")
    assert world.running() == {"b": 2, "c": 2}


def test_one_cluster_needs_no_network():
    assert fleet(gang(plugins=TORCH), network="", a=1, b=2).running() == {"b": 2}


def test_a_waiting_process_group_holds_up_no_job_that_may_spread():
    world = fleet(auto(4, plugins=TORCH), auto(4, name="free"), network="", a=2, b=2)
    assert world.running("free") == {"a": 2, "b": 2}


def delete(world):
    member, id_ = world.attempts(child="job-g-1")[0]
    member.delete(id_)
    world.settle()


def crash(world):
    world.crash("job-g-1")
    world.wait(30)


def fail(world):
    world.finish(child="job-g-1", phase="Failed")


def drain(world):
    world.configure(world.placement().children["job-g-1"].cluster, draining=True)


def lose(world):
    world.disconnect(cluster := world.placement().children["job-g-1"].cluster)
    world.members[cluster].jobs.clear()
    world.settle()
    world.wait(3600)


@pytest.mark.parametrize("job", [auto(4, plugins=TORCH), gang(pods=2, plugins=TORCH)])
@pytest.mark.parametrize("fault", [delete, crash, fail, drain, lose])
def test_when_one_restarts_all_do(job, fault):
    world = fleet(annotated(job, on_cluster_loss="Failover"), a=2, b=2, c=2)
    [before] = set(told(world, "PET_RDZV_ID"))
    world.restart()
    world.settle()
    fault(world)
    assert attempts(world) == [2, 2]
    [after] = set(told(world, "PET_RDZV_ID"))
    assert after != before
    world.finish()
    assert world.phase() == "Completed"


@pytest.mark.parametrize("job", [auto(4, plugins=TORCH), gang(pods=2, plugins=TORCH)])
def test_a_group_that_lost_a_cluster_moves_whole_once_another_network_has_room(job):
    world = fleet(annotated(job, on_cluster_loss="Failover"), a=2, b=2)
    world.join("small", 3, network="other")
    lose(world)
    assert "nowhere to go" in world.why()["message"]
    world.join("large", 4)
    world.wait(60)
    assert world.running() == {"large": 4}
    assert set(attempts(world)) == {2}
    world.finish()
    assert world.phase() == "Completed"


def test_failures_use_up_the_restarts():
    world = fleet(annotated(gang(plugins=TORCH), max_restarts="1"), a=1, b=1)
    fail(world)
    fail(world)
    world.wait(30)
    assert world.phase() == "Failed"
    assert max(attempt for _, attempt in world.runs()) == 2


@pytest.mark.parametrize("fault", [delete, crash, fail])
def test_nothing_restarts_once_a_child_has_completed(fault):
    world = fleet(gang(plugins=TORCH), a=1, b=1)
    world.finish(child="job-g-0")
    fault(world)
    assert world.phase() == "Failed"
    assert world.runs() == [("job-g-0", 1), ("job-g-1", 1)]


@pytest.mark.parametrize("plugins", [TORCH, {"env": []}])
def test_a_new_size_reaches_every_pod(plugins):
    world = fleet(hyperjob(part("x"), part("y"), name="job", plugins=plugins), a=4)
    world.apply(hyperjob(part("x"), part("y", pods=2), name="job", plugins=plugins))
    assert attempts(world) == [2, 2]
    assert told(world, "HYPERFED_WORLD_SIZE") == ["3", "3"]


def test_an_edit_of_one_group_restarts_the_other():
    world = fleet(hyperjob(part("x"), part("y"), name="job", plugins=TORCH), a=4)
    world.apply(hyperjob(part("x"), part("y", gpus=4), name="job", plugins=TORCH))
    assert attempts(world) == [2, 2]
    assert told(world, "PET_NPROC_PER_NODE") == ["8", "4"]
