"""Measures the memory of one agent process, on a real API server with a large cluster."""

import asyncio
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import resident_mib
from benchmarks.hub import Hub, in_parallel, running_hub, say
from benchmarks.members import running_pod
from benchmarks.scale import objects
from hyperfed import AsyncClient
from hyperfed.fleet import Fleet
from hyperfed.kube import KubeClient
from hyperfed_sandbox.members import STANDIN, local_members
from hyperfed_sandbox.sandbox import Sandbox
from hyperfed_services.runtime.processes import spawn

_CLUSTER = "large"
_PODS_PER_JOB = 8


async def agent_memory(nodes: int, pods: int) -> float:
    """The most MiB that it held, from its start until the hub has all that it reports."""
    fleet = Fleet.model_validate({"clusters": [{"name": _CLUSTER}]})
    with tempfile.TemporaryDirectory(prefix="hyperfed-scale-") as name:
        folder = Path(name)
        with local_members(folder / "members", fleet, volcano=False) as kubeconfigs:
            # They would collect the pods, whose jobs don't exist.
            for part in (STANDIN, f"controllers/{_CLUSTER}"):
                Sandbox(folder / "members").kill(part)
            say(f"creating {nodes} nodes and {pods} pods")
            await _fill(kubeconfigs[_CLUSTER], nodes, pods)
            async with running_hub(folder) as hub:
                return await _watch_agent(hub, kubeconfigs[_CLUSTER], folder, nodes)


async def _fill(kubeconfig: Path, nodes: int, pods: int) -> None:
    """Every pod is a Volcano job's, of which the agent keeps more than of others."""
    spec = objects.pod_spec(objects.BUSY, gpus=0)

    async def add_node(index: int) -> None:
        await kube.create("/api/v1/nodes", objects.node(f"node-{index}", index))

    async def add_pod(index: int) -> None:
        name = f"job-{index // _PODS_PER_JOB}"
        job = {"metadata": {"namespace": "default", "name": name, "uid": f"uid-of-{name}"}}
        pod = running_pod(job, f"{name}-worker-{index}", f"node-{index % nodes}", spec)
        await kube.create("/api/v1/namespaces/default/pods", pod)

    async with await KubeClient.open(kubeconfig) as kube:
        await in_parallel(16, add_node, range(nodes))
        await in_parallel(16, add_pod, range(pods))


async def _watch_agent(hub: Hub, kubeconfig: Path, folder: Path, nodes: int) -> float:
    async with AsyncClient(hub.config_path) as client:
        token = (await client.create_join_token(_CLUSTER)).token
        flags: list[str | Path] = ["--hub", hub.address, "--kubeconfig", kubeconfig]
        flags += ["--state-dir", folder / "agent", "--join-token", token]
        log = folder / "agent.log"
        agent = spawn([sys.executable, "-m", "hyperfed_cli", "agent", *flags], log=log)
        try:
            most, reported = 0.0, 0
            while reported < nodes:
                await asyncio.sleep(0.1)
                if agent.poll() is not None:
                    raise RuntimeError(f"the agent ended: {log.read_text()}")
                status = (await client.get("cluster", _CLUSTER)).to_dict()["status"]
                reported = status.get("nodes", {}).get("total", 0)
                most = max(most, resident_mib(agent.pid))
            return most
        finally:
            agent.kill()
            agent.wait()
