"""Tests claims whose fate depends on the order in which kube-scheduler takes pods and devices."""

import pytest

from hyperfed.dra.inventory import INVENTORY, read_inventory
from tests.hub import builders as b
from tests.hub import devices as d
from tests.hub.devices import A100, GPU, H100, DeviceWorld, choice, gpus, template
from tests.hub.placement.test_device_claims import (
    IS_A100,
    IS_H100,
    MIXED,
    NUMA,
    claiming,
    matching,
    most_pods,
)

ANY, ONLY_H100, ONLY_A100 = (
    template(choice(1, *selectors), name=name)
    for name, selectors in (("any", ()), ("h100", [IS_H100]), ("a100", [IS_A100]))
)


def applied(nodes, *tasks):
    """Each task is its pods, its CPUs and its claims."""
    world = DeviceWorld().add("a", *nodes, more=[c for _, _, *claims in tasks for c in claims])
    specs = [(pods, d.pod_with(*claims, requests={"cpu": cpu})) for pods, cpu, *claims in tasks]
    world.apply(
        b.vcjob(
            *(b.task(f"t{n}", pods, pod=pod) for n, (pods, pod) in enumerate(specs)), name="job"
        )
    )
    return world


def test_a_job_waits_if_one_task_could_take_the_only_devices_of_another():
    world = applied([MIXED], (2, 1, ANY), (2, 1, ONLY_H100))
    assert not world.hosts()
    assert "other tasks could take what task t1 needs" in world.reason()


def test_tasks_share_a_node_if_its_devices_come_in_a_harmless_order():
    assert applied([MIXED], (2, 1, ANY), (2, 1, ONLY_A100)).hosts() == {"a-0": 4}


def test_tasks_get_nodes_of_their_own_where_sharing_is_a_risk():
    world = applied([MIXED, gpus(4, A100)], (2, 1, ANY), (2, 1, ONLY_H100))
    [child] = world.placement().children.values()
    assert child.hosts == ({"a-1": 2}, {"a-0": 2})


def test_a_task_without_claims_could_take_the_cpus_beside_the_devices():
    assert not applied([gpus(1), []], (1, 16, ANY), (7, 16)).hosts()


@pytest.mark.parametrize(("leader", "workers"), [((1, 8, ANY), 399), ((1, 8), 400)])
def test_a_leader_and_its_workers_fill_a_large_cluster_to_the_last_gpu(leader, workers):
    assert sum(applied([gpus()] * 50, leader, (workers, 1, ANY)).hosts().values()) == workers + 1


def test_small_pods_could_leave_no_node_with_room_for_a_large_one():
    pair = template(choice(2))
    assert not applied([gpus()] * 2, (1, 1, pair), (14, 1, ANY)).hosts()
    assert applied([gpus()] * 2, (1, 1, pair), (13, 1, ANY)).hosts()


def test_a_count_holds_whichever_slice_the_scheduler_begins_with():
    wanted, pool = template(choice(1), choice(1, IS_H100)), {"name": "p", "resourceSliceCount": 2}
    halves = [d.resource_slice("a-0", gpus(2, each), pool=pool) for each in (A100, H100)]
    for n, half in enumerate(halves):
        half["metadata"]["name"] += str(n)
        for device in half["spec"]["devices"]:
            device["name"] += f"-{n}"
    assert most_pods([gpus(2, A100) + gpus(2, H100)], wanted) == 2
    assert most_pods([[]], wanted, more=halves) == 1


def test_a_count_holds_where_unlike_devices_alternate():
    nodes = [gpus(1, A100) + gpus(3, H100) + gpus(2, A100)]
    assert most_pods(nodes, template(choice(1), choice(1, IS_H100))) == 2


def test_pairs_that_match_are_counted_without_trying_every_order():
    paired = [[d.device(type="gpu", numa=n % 16) for n in range(32)]]
    world = applied(paired, (16, 1, matching("numa", choice(), choice())))
    assert world.hosts() == {"a-0": 16}


@pytest.mark.parametrize(
    ("other", "wanted", "reason"),
    [
        (NUMA, matching("numa", choice("All")), "don't all agree in gpu.nvidia.com/numa"),
        (gpus(2), matching("numa", choice("All")), "don't all agree in gpu.nvidia.com/numa"),
        (gpus(33), template(choice("All")), "comes to 33 on some nodes, and may have 32"),
    ],
)
def test_a_node_on_which_all_is_an_error_stops_the_pod_everywhere(other, wanted, reason):
    assert applied([gpus(2, numa=0)], (1, 1, wanted)).hosts()
    assert reason in applied([gpus(2, numa=0), other], (1, 1, wanted)).reason()


@pytest.mark.parametrize(
    "requests",
    [
        [[choice(3, IS_H100), choice("All", IS_A100)]],
        [[choice("All"), choice(1, IS_A100)], choice(1, IS_H100)],
        [choice(1), choice("All", IS_H100)],
    ],
)
def test_the_hub_does_not_count_on_what_kubernetes_gets_wrong_with_all(requests):
    assert (
        "kube-scheduler 1.34 gets wrong" in applied([MIXED], (1, 1, template(*requests))).reason()
    )


def test_all_may_be_the_first_alternative():
    wanted = template([choice("All", IS_H100), choice(1, IS_A100)])
    assert most_pods([MIXED], wanted) == 3


def test_a_selector_is_also_run_on_nodes_that_an_allocated_claim_rules_out():
    shared, wanted = d.allocated("a-0", 0, name="shared"), template(choice(1, f"{GPU}.numa == 0"))
    assert "it has no numa" in applied([gpus(2, numa=0), gpus(2)], (1, 1, shared, wanted)).reason()


def test_selectors_that_tell_all_devices_apart_cost_no_other_job_its_nodes():
    nodes = [[d.device(type="gpu", serial=8 * node + n) for n in range(8)] for node in range(40)]
    bits = [
        template(choice(1, f"{GPU}.serial / {1 << n} % 2 == 0"), name=f"b{n}") for n in range(9)
    ]
    world = DeviceWorld().add("a", *nodes, more=[*bits, whole := template(choice(8))])
    world.apply(claiming(whole, pods=40))
    assert len(world.hosts()) == 40
    assert 0 < len(read_inventory(world.members["a"].contents[INVENTORY]).evaluated) < 9
