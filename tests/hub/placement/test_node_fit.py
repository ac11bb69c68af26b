"""Pods are fitted against nodes, and what is promised stays reserved until it is bound."""

import pytest

from hyperfed.pods import HOSTNAME, REQUIRED, Taint
from hyperfed_hub.status.cluster_status import cluster_status
from tests.hub.builders import APART, GPU, asking, job, node, task, vcjob
from tests.hub.world import World


def needing(operator, *values):
    term = {"matchExpressions": [{"key": "gen", "operator": operator, "values": list(values)}]}
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}}


def with_port(field, **pod):
    spec = asking({GPU: 1}, **pod)
    spec["containers"][0]["ports"] = [{"containerPort": 80, field: 80}]
    return spec


def starting_with(cpu, **fields):
    first = {"name": "init", "image": "a", "resources": {"requests": {"cpu": cpu}}, **fields}
    return asking({"cpu": 8}, initContainers=[first])


SPOT = (Taint("spot", "yes"),)
GENERATIONS = [node(1, labels={"gen": "3"}), node(2, labels={"gen": "4"}), node(4)]

FITS = {
    "GPUs, under limits only": ([node(8), node(3)], asking({GPU: 2}), 5),
    "another accelerator": ([node(8), node(0, {"amd.com/gpu": 4})], asking({"amd.com/gpu": 1}), 4),
    "CPU in thousandths": ([node(8, {"cpu": "2500m"})], asking({"cpu": "600m"}), 4),
    "memory": ([node(8, {"memory": "10Gi"})], asking({GPU: 1, "memory": "3Gi"}), 3),
    "ephemeral storage": ([node(8, {"ephemeral-storage": 9})], asking({"ephemeral-storage": 4}), 2),
    "pod slots": ([node(8, {"pods": 3})], {}, 3),
    "resources on different nodes": ([node(0), node(8, {"cpu": 1})], asking({GPU: 1, "cpu": 2}), 0),
    "node selector": (GENERATIONS, {"nodeSelector": {"gen": "4"}}, 2),
    "affinity In": (GENERATIONS, needing("In", "3", "4"), 3),
    "affinity NotIn": (GENERATIONS, needing("NotIn", "4"), 5),
    "affinity Gt": (GENERATIONS, needing("Gt", "3"), 2),
    "affinity DoesNotExist": (GENERATIONS, needing("DoesNotExist"), 4),
    "taint": ([node(taints=SPOT), node(1)], {}, 1),
    "toleration": ([node(taints=SPOT)], {"tolerations": [{"key": "spot", "value": "yes"}]}, 8),
    "other toleration": ([node(taints=SPOT)], {"tolerations": [{"key": "spot", "value": "no"}]}, 0),
    "soft taint": ([node(taints=(Taint("spot", "", "PreferNoSchedule"),))], {}, 8),
    "cordon": ([node(unschedulable=True), node(1)], {}, 1),
    "not Ready": ([node(ready=False), node(1)], {}, 1),
    "anti-affinity by hostname": ([node()] * 3, APART, 3),
    "host port": ([node()] * 2, with_port("hostPort"), 2),
    "host network": ([node()] * 2, with_port("containerPort", hostNetwork=True), 2),
    "large init container": ([node()], starting_with(32), 2),
    "small init container": ([node()], starting_with(1), 8),
    "sidecar": ([node()], starting_with(8, restartPolicy="Always"), 4),
}


@pytest.mark.parametrize(("nodes", "pod", "most"), FITS.values(), ids=FITS)
def test_exactly_as_many_pods_as_fit_are_placed(nodes, pod, most):
    world = World(job("over", most + 1, 1, pod), a=nodes)
    assert not world.placement("over").children
    if most:
        world.apply(job("job", most, 1, pod))
        assert world.running() == {"a": most}


def test_case_free_gpus_scattered_over_nodes_hold_no_large_pod():
    world = World(a=8, b=1)
    world.occupy("a", 6)
    world.apply(job(), job("second"))
    assert world.running() == {"b": 1}
    assert world.reasons("second")["a"] == (f"needs 8 {GPU} on one node; the most free is 2", False)


def test_case_gpus_on_unusable_nodes_do_not_count():
    nodes = [node(unschedulable=True), node(taints=SPOT), node(ready=False)]
    nodes += [node(8, {"pods": 0}), node(8, {"memory": "1Gi"})]
    world = World(job(pod=asking({GPU: 8, "memory": "2Gi"})), a=nodes)
    assert not world.placement().children
    message, never = world.reasons()["a"]
    assert message.endswith(
        "(1 node cordoned, 1 node tainted spot=yes:NoSchedule, 1 node not Ready)"
    )
    assert not never


def test_case_gpus_in_the_second_task_only_count():
    world = World(vcjob(task("ps", 1, 0), task("worker", 2, 8), name="job"), a=1, b=2)
    assert world.running() == {"b": 3}


def test_case_three_jobs_between_two_reports():
    world = World(a=1, b=1)
    for name in ("p", "q", "r"):
        world.put(job(name))
        world.decide()
    world.settle()
    assert [world.running(name) for name in "pqr"] == [{"a": 1}, {"b": 1}, {}]


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_case_a_reservation_counts_once(bound, restart):
    world = World(a=2)
    world.members["a"].binds = bound
    world.apply(job("p"))
    if restart:
        world.restart()
    world.apply(job("q"), job("r"))
    assert [bool(world.placement(name).children) for name in "pqr"] == [True, True, False]


def test_small_pods_are_packed_so_that_nodes_stay_whole():
    world = World(*(job(f"small{n}", gpus=1) for n in range(8)), job(), a=2)
    assert world.running() == {"a": 1}


def test_a_reservation_moves_when_other_tenants_take_its_node():
    world = World(a=2)
    world.members["a"].binds = False
    world.apply(job("p"))
    assert world.placement("p").children["p"].hosts == ({"a-0": 1},)
    world.occupy("a", 8, nodes=1)
    world.apply(job("q"))
    assert not world.placement("q").children


def test_added_pods_keep_away_from_those_that_run():
    world = World(job(pods=2, gpus=1, pod=APART), a=3)
    world.apply(job(pods=3, gpus=1, pod=APART))
    assert world.placement().children["job"].hosts == ({"a-0": 1, "a-1": 1, "a-2": 1},)
    world.apply(job(pods=4, gpus=1, pod=APART))
    assert world.status()["children"][0]["replicas"] == 3
    assert world.why()["never"]


def test_a_host_port_stays_taken_until_its_job_ends():
    pod = with_port("hostPort")
    world = World(job("p", pod=pod), a=1)
    world.apply(job("q", pod=pod))
    assert not world.placement("q").children
    world.finish("p")
    assert world.running("q") == {"a": 1}


def test_a_cluster_takes_no_work_before_its_full_report():
    world = World(a=1)
    world.restart()
    world.put(job())
    assert not world.decide()
    assert world.reasons() == {"a": ("its agent is not connected", False)}
    assert not world.why()["never"]


def test_the_summary_counts_reservations_and_outlasts_the_agent():
    world = World(a=[node(), node(), node(ready=False, labels={HOSTNAME: "down"})])
    world.members["a"].binds = False
    world.apply(job(gpus=3))
    status = cluster_status(world.state.members["a"], {}, 0)
    assert status["resources"][GPU] == {"total": "24", "free": "13"}
    assert (status["phase"], status["nodes"]) == ("Ready", {"total": 3, "ready": 2})
    world.restart()
    away = cluster_status(world.state.members["a"], status, 60)
    assert (away["phase"], away["resources"]) == ("Disconnected", status["resources"])
    assert cluster_status(None, {}, 0)["phase"] == "Joining"
