import asyncio
import itertools

import pytest

from hyperfed.fleet import Fleet
from hyperfed_agent.kube import KubeClient
from hyperfed_sandbox.members import local_members
from tests.agent.bench import Bench
from tests.agent.objects import CLUSTER, GPU
from tests.agent.rig import Rig

_serial = itertools.count()


@pytest.fixture
def bench():
    """A core that has had its first, empty orders."""
    bench = Bench()
    bench.orders(full=True)
    return bench


@pytest.fixture(scope="package")
def kubeconfig(tmp_path_factory):
    nodes = [{"count": 4, "resources": {GPU: 8, "cpu": 64, "memory": "256Gi"}}]
    fleet = Fleet.model_validate({"clusters": [{"name": CLUSTER, "nodes": nodes}]})
    with local_members(tmp_path_factory.mktemp("member"), fleet) as kubeconfigs:
        yield kubeconfigs[CLUSTER]


@pytest.fixture
async def kube(kubeconfig):
    async with await KubeClient.open(kubeconfig) as client:
        yield client


@pytest.fixture
async def namespace(kube):
    name = f"test-{next(_serial)}"
    await kube.create("/api/v1/namespaces", {"metadata": {"name": name}})
    return name


@pytest.fixture
async def spawn():
    """Starts tasks that end with the test."""
    tasks = []

    def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        assert not isinstance(result, Exception), result


@pytest.fixture
async def rig(tmp_path, kubeconfig, namespace):
    async with Rig(tmp_path, kubeconfig, namespace) as rig:
        yield rig
