"""Tests a member with DRA devices, whose claims the real kube-scheduler allocates."""

import asyncio

import psutil
import pytest

from hyperfed.fleet import Fleet, FleetCluster
from hyperfed.kube import KubeClient
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import local_members
from hyperfed_sandbox.standin.objects import condition, phase_of
from tests.sandbox.api import Namespace
from tests.sandbox.builders import task, vcjob
from tests.sandbox.device_cluster import device_cluster
from tests.support import eventually

DEVICES = [
    {"class": "gpu.nvidia.com", "count": 3, "used": 1},
    {"class": "mig.nvidia.com", "count": 7, "attributes": {"profile": "1g.10gb"}},
    {"class": "compute-domain-default-channel.nvidia.com"},
    {"class": "nic.example.com", "attributes": {"firmware": {"version": "1.2.3"}, "rdma": True}},
]
NODES = [{"count": 2, "resources": {"cpu": 8}, "devices": DEVICES}]
LARGE = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('70Gi')) >= 0"
WANTED = {"deviceClassName": "gpu.nvidia.com", "count": 2}
REQUEST = {"name": "gpus", "exactly": WANTED | {"selectors": [{"cel": {"expression": LARGE}}]}}
TEMPLATE = {"spec": {"spec": {"devices": {"requests": [REQUEST]}}}}
POD = {
    "restartPolicy": "Never",
    "resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "two"}],
    "containers": [{"name": "main", "image": "none", "resources": {"claims": [{"name": "gpus"}]}}],
}


@pytest.mark.variant
async def test_a_gang_with_claims_starts_only_when_all_are_allocated(tmp_path):
    fleet = Fleet.model_validate({"clusters": [{"name": "a", "nodes": NODES}]})
    with local_members(tmp_path, fleet) as kubeconfigs:
        sandbox = Sandbox(tmp_path)
        sockets = psutil.Process(sandbox.pid("scheduler/a")).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        async with await KubeClient.open(kubeconfigs["a"]) as client:
            space = await Namespace(client, "team").open()
            await space.create("ResourceClaimTemplate", TEMPLATE | {"metadata": {"name": "two"}})
            await space.create("Job", vcjob(task(replicas=1, spec=POD), name="first"))
            await space.reaches("Running", "first", running=1)
            [claim] = await space.list("ResourceClaim")
            results = claim["status"]["allocation"]["devices"]["results"]
            assert {result["device"] for result in results} == {"gpu-1", "gpu-2"}

            async def one_is_refused():
                pods = [p for p in await space.list("Pod") if p["metadata"]["name"][0] == "j"]
                said = [condition(pod, "PodScheduled").get("message", "") for pod in pods]
                assert any("cannot allocate all claims" in text for text in said)
                return any("nodeName" in pod["spec"] for pod in pods)

            await space.create("Job", vcjob(task(replicas=2, spec=POD)))
            await eventually(one_is_refused)
            sandbox.kill("scheduler/a")
            await space.end_pod("first-worker-0")
            await space.reaches("Completed", "first")
            waiting = [await space.get("Pod", f"j-worker-{index}") for index in (0, 1)]
            assert list(map(phase_of, waiting)) == ["Pending", "Pending"]
            await asyncio.to_thread(sandbox.start, "scheduler/a")
            await space.reaches("Running", running=2)
            await a_pod_gets_its_volume_and_its_compute_domain(space)


async def a_pod_gets_its_volume_and_its_compute_domain(space):
    size = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    await space.create("PersistentVolumeClaim", {"metadata": {"name": "data"}, "spec": size})
    domain = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": "imex"}}}
    await space.create("ComputeDomain", {"metadata": {"name": "d"}, "spec": domain})
    spec = POD | {
        "resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "imex"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    }
    await space.create("Pod", {"metadata": {"name": "p"}, "spec": spec})

    async def bound():
        return "nodeName" in (await space.get("Pod", "p"))["spec"]

    await eventually(bound)


@pytest.mark.long
async def test_one_api_server_judges_one_case_after_another(tmp_path):
    template = TEMPLATE | {
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "two", "namespace": "default"},
    }
    async with device_cluster(tmp_path) as cluster:
        for name in ("a", "b"):
            await cluster.load(FleetCluster(name=name, nodes=NODES), template)
            nodes = await cluster.schedule(POD, POD, POD)
            assert sorted(nodes, key=str) == [None, f"{name}-0", f"{name}-1"]
            await cluster.clear()
