"""Provides the agent's core on its own, and one real member cluster that these tests share."""

import asyncio
import base64
import itertools
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import yaml
from kubernetes.aio.config import incluster_config

from hyperfed.fleet import Fleet
from hyperfed.kube import KubeClient
from hyperfed_agent import agent
from hyperfed_agent.core.model import Ref
from hyperfed_agent.paths import path_of
from hyperfed_sandbox.members import local_members
from tests.agent.bench import Bench
from tests.agent.objects import CLUSTER, GPU
from tests.agent.rig import Rig
from tests.deploy.releases import render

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


@pytest.fixture
def secret_namespaces():
    """Tests send Secrets to namespaces that don't exist yet."""
    return ["*"]


@pytest.fixture
async def documented_rights(
    rig, kube, kubeconfig, namespace, secret_namespaces, tmp_path, monkeypatch
):
    """The agent runs as in a pod, with no more rights than its chart gives."""
    values = {"hubs": ["unused:1"], "secretNamespaces": secret_namespaces}
    for obj in await asyncio.to_thread(render, "agent", namespace, **values):
        if obj["kind"] != "DaemonSet":
            place = obj["metadata"].get("namespace", "")
            await kube.create(path_of(Ref(obj["apiVersion"], obj["kind"]).at(place)), obj)
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    issued = await kube.create(f"{accounts}/agent/token", {"spec": {}})
    cluster = yaml.safe_load(kubeconfig.read_text())["clusters"][0]["cluster"]
    (tmp_path / "token").write_text(issued["status"]["token"])
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(cluster["server"]).port))
    (tmp_path / "namespace").write_text(namespace)
    monkeypatch.setattr(agent, "POD_NAMESPACE_FILE", tmp_path / "namespace")
    rig.settings = replace(rig.settings, kubeconfig=None, lease_namespace=None)
