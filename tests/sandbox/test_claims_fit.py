"""Compares how many pods with random claims the hub fits with how many kube-scheduler binds."""

import random

import pytest

from hyperfed.fleet import Fleet
from hyperfed.manifests import check
from hyperfed_hub.dryrun.plan import preview, state_of
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_sandbox.standin.objects import path_of
from tests.hub import builders as b
from tests.hub import devices as d
from tests.sandbox.device_cluster import device_cluster
from tests.support import eventually

MOST_PODS = 5
SELECTORS = [
    f"{d.GPU}.productName == '{d.H100}'",
    f"{d.GPU}.productName.lowerAscii().matches('a100|l4')",
    f"{d.GPU}.cudaComputeCapability.isGreaterThan(semver('8.0.0'))",
    f"device.capacity['{d.NVIDIA}'].memory.compareTo(quantity('40Gi')) >= 0",
    f"cel.bind(gpu, {d.GPU}, gpu.?numa.orValue(0) == 0)",
    f"{d.GPU}.uuid < 'GPU-a'",
    f"'{d.NIC}' in device.attributes || !has(device.attributes['{d.NIC}'].speed)",
]


def random_nodes(chance):
    def devices():
        count, product = chance.randint(1, 6), chance.choice([d.H100, d.H100, d.A100, "NVIDIA L4"])
        attributes = {"productName": product} | chance.choice([{}, {"numa": 0}, {"numa": 1}])
        used = chance.choice([0, 0, chance.randint(0, count)])
        return {"class": d.NVIDIA, "count": count, "used": used, "attributes": attributes}

    nic = {"class": d.NIC, "count": 2}
    return [
        {
            "resources": {"cpu": chance.choice([3, 16])},
            "devices": [devices() for _ in range(chance.randint(1, 3))] + [nic],
        }
        for _ in range(chance.randint(1, 3))
    ]


def random_claim(chance, name):
    def choice():
        count = chance.choice([1, 1, 1, 2, 2, 3, "All"])
        return d.choice(count, *chance.sample(SELECTORS, chance.choice([0, 1, 1, 2])))

    requests = [
        [choice(), choice()] if chance.random() < 0.3 else choice()
        for _ in range(chance.choice([1, 1, 2]))
    ]
    if chance.random() < 0.3:
        attribute = chance.choice(["productName", "numa"])
        return d.template(*requests, name=name, match=[f"{d.NVIDIA}/{attribute}"])
    return d.template(*requests, *[d.choice(of=d.NIC)] * (chance.random() < 0.2), name=name)


def fitted(fleet, claims):
    scheduler, objects = Scheduler(state_of(fleet, claims)), [check(each)[0] for each in claims]
    jobs = (check(b.job("j", n + 1, pod=d.pod_with(*claims)))[0] for n in range(MOST_PODS))
    return sum(preview(scheduler, [*objects, job], 0)[0].placed for job in jobs)


@pytest.mark.long
async def test_kube_scheduler_binds_as_many_pods_as_the_hub_fits(tmp_path):
    async def bound(least):
        pods = (await cluster.client.get(path_of("Pod", "default")))["items"]
        count = sum("nodeName" in pod["spec"] for pod in pods)
        assert count >= least, seed
        return [count]

    async with device_cluster(tmp_path) as cluster:
        for seed in range(10):
            chance = random.Random(seed)
            given = {"name": f"c{seed}", "nodes": random_nodes(chance)}
            fleet = Fleet.model_validate({"clusters": [given]})
            claims = [random_claim(chance, f"t{seed}-{n}") for n in range(chance.choice([1, 1, 2]))]
            await cluster.load(fleet.clusters[0], *claims)
            await cluster.schedule(*[d.pod_with(*claims)] * MOST_PODS)
            expected = fitted(fleet, claims)
            assert await eventually(lambda least=expected: bound(least)) == [expected], seed
            await cluster.clear()
