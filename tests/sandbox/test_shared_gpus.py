"""Tests the stand-ins for HAMi, Volcano's vGPU and NVIDIA's device plugin."""

import pytest

from hyperfed.fleet import FleetCluster
from hyperfed.sharing.cards import GPU, HAMI, VGPU
from hyperfed_sandbox.fleet_objects import cluster_objects
from hyperfed_sandbox.standin.objects import phase_of
from tests.sandbox.cluster import Cluster


def shared(scheme, used=None, **fields):
    group = {"resources": {"cpu": 64, GPU: 2}, "sharing": {"scheme": scheme, **fields}}
    node, *others = cluster_objects(FleetCluster(name="c", nodes=[group | {"used": used or {}}]))
    cluster = Cluster(node)
    for pod in (obj for obj in others if obj["kind"] == "Pod"):
        cluster.add("Pod", pod)
    return cluster


def running(cluster, scheduler, limits, pods=12):
    names = [f"p{len(cluster.pods) + index}" for index in range(pods)]
    for name in names:
        container = {"name": "main", "resources": {"limits": limits}}
        spec = {"schedulerName": scheduler, "containers": [container]}
        cluster.add("Pod", {"metadata": {"name": name}, "spec": spec})
    cluster.run()
    return sum(phase_of(cluster.pods[name]) == "Running" for name in names)


@pytest.mark.parametrize(
    ("scheduler", "limits", "count"),
    [
        ("hami-scheduler", {GPU: 1, HAMI.memory: 6000}, 4),
        ("default-scheduler", {HAMI.memory: 6000}, 4),
        ("hami-scheduler", {GPU: 1, HAMI.memory: 1, HAMI.cores: 30}, 6),
        ("hami-scheduler", {GPU: 1, HAMI.memory: 1}, 10),
        ("hami-scheduler", {GPU: 2, HAMI.percentage: 50}, 2),
        ("hami-scheduler", {GPU: 3, HAMI.percentage: 1}, 0),
        ("hami-scheduler", {GPU: 1}, 2),
        ("volcano", {GPU: 1, HAMI.memory: 6000}, 0),
        ("volcano", {GPU: 1}, 0),
    ],
)
def test_hami_fits_each_card_and_serves_only_its_own_pods(scheduler, limits, count):
    assert running(shared("hami", memory="16Gi", replicas=5), scheduler, limits) == count


def test_an_exclusive_card_takes_no_other_pod():
    cluster = shared("hami", used={GPU: 1})
    assert running(cluster, "hami-scheduler", {HAMI.memory: 1, HAMI.cores: 100}, 2) == 1
    assert running(cluster, "hami-scheduler", {HAMI.memory: 1}, 1) == 0


@pytest.mark.parametrize(("scheduler", "count"), [("volcano", 4), ("default-scheduler", 0)])
def test_volcano_fits_each_card(scheduler, count):
    limits = {VGPU.cards: 1, VGPU.memory: 6000}
    assert running(shared("volcano-vgpu", memory="16Gi"), scheduler, limits) == count


@pytest.mark.parametrize(("scheme", "count"), [("time-slicing", 4), ("mps", 0)])
def test_mps_refuses_several_replicas(scheme, count):
    assert running(shared(scheme, replicas=4), "volcano", {GPU: 2}) == count
