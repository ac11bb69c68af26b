"""Runs one API server with the real kube-scheduler and claim controller, for many cases in turn."""

import asyncio
import re
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

from hyperfed.fleet import Fleet
from hyperfed.kube import Informer, KubeClient
from hyperfed.pods import HOSTNAME
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.fleet_objects import cluster_objects
from hyperfed_sandbox.members import STANDIN, local_members
from hyperfed_sandbox.standin.objects import condition, path_of
from hyperfed_sandbox.standin.provision import populate
from tests.hub import devices as d
from tests.support import eventually

_NO_NODES = {"count": 0, "resources": {}, "devices": [{"class": "none.example.com"}]}
_FINAL = re.compile(
    "cannot allocate all claims|Insufficient |resourceclaim not available on the node"
    '|device class .* does not exist|running "DynamicResources" filter plugin'
)
"""What the scheduler says once it has tried a pod. Other messages say that it is still waiting."""


class Verdict(NamedTuple):
    node: str | None
    message: str = ""


@asynccontextmanager
async def device_cluster(folder):
    """Give a DeviceCluster that has no nodes. Nothing runs its pods."""
    fleet = Fleet.model_validate({"clusters": [{"name": "dra", "nodes": [_NO_NODES]}]})
    with local_members(folder, fleet, volcano=False) as kubeconfigs:
        Sandbox(folder).kill(STANDIN)
        async with await KubeClient.open(kubeconfigs["dra"]) as client:
            cluster = DeviceCluster(client, kubeconfigs["dra"])
            watching = asyncio.create_task(cluster.pods.run())
            try:
                yield cluster
            finally:
                watching.cancel()


class DeviceCluster:
    def __init__(self, client, kubeconfig):
        self.client, self.kubeconfig = client, kubeconfig
        self.pods = Informer(client, path_of("Pod", "default"), self._changed, slim=_outcome)
        self._verdicts = defaultdict(asyncio.Future)
        self._serial = count()

    def _changed(self, _, new):
        name, verdict = new or ("", None)
        if verdict and not self._verdicts[name].done():
            self._verdicts[name].set_result(verdict)

    async def load(self, cluster, *objects):
        """Create a FleetCluster's nodes, devices and tenants, and then `objects`."""
        await self.create(*cluster_objects(cluster), *objects)

    async def create(self, *objects):
        """Create the objects, and wait until kube-scheduler knows them.

        A watch shows objects in order, so it does once it has bound a pod that needs a later one of
        each kind. Returns the name that those later objects have.
        """
        await populate(self.client, list(objects))
        name = f"marker-{next(self._serial)}"
        driver = f"{name}.example.com"
        wanted = d.template(d.choice(of=name), name=name)
        marker = [
            plain_node(name, 1, {}),
            d.device_class(name, f"device.driver == '{driver}'"),
            d.resource_slice(name, [d.device()], driver),
            wanted,
        ]
        await populate(self.client, marker)
        await self._create_pod(name, d.pod_with(wanted) | {"nodeSelector": {HOSTNAME: name}})
        await eventually(lambda: self.pods.items.get(("default", name)) == (name, Verdict(name)))
        return name

    async def _create_pod(self, name, spec):
        pod = {"metadata": {"name": name}, "spec": spec}
        await self.client.create(path_of("Pod", "default"), pod)

    async def verdict(self, spec):
        """Create a pod, and wait until kube-scheduler has bound it or has said why it can't."""
        await self._create_pod(name := f"pod-{next(self._serial)}", spec)
        try:
            verdict = await asyncio.wait_for(self._verdicts[name], 60)
        except TimeoutError:
            pod = await self.client.get(path_of("Pod", "default", name))
            raise AssertionError(f"{name} has no verdict: {pod['status']}") from None
        if not verdict.node:
            # It would be tried again after every change of a claim.
            await self.client.delete(path_of("Pod", "default", name), grace_seconds=0)
        return verdict

    async def schedule(self, *specs):
        """Create pods one after another, and return the node of each, or None if it has none."""
        return [(await self.verdict(spec)).node for spec in specs]

    async def clear(self):
        """Delete the pods, and all that `load` created but namespaces and accounts."""
        kinds = ("Pod", "ResourceClaim", "ResourceClaimTemplate", "ResourceSlice", "DeviceClass")
        for kind in (*kinds, "Node"):
            listed = (await self.client.get(path_of(kind)))["items"]
            paths = [
                path_of(kind, obj["metadata"].get("namespace", ""), obj["metadata"]["name"])
                for obj in listed
            ]
            await asyncio.gather(
                *(self.client.delete(path, grace_seconds=0) for path in paths),
                return_exceptions=True,  # A controller may have been quicker.
            )

        async def released():
            return not (await self.client.get(path_of("ResourceClaim")))["items"]

        await eventually(released)


def plain_node(name, cpu, labels):
    has = {"cpu": str(cpu), "memory": "64Gi", "pods": "110"}
    ready = [{"type": "Ready", "status": "True"}]
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": {HOSTNAME: name, **labels}},
        "status": {"capacity": has, "allocatable": has, "conditions": ready},
    }


def _outcome(pod):
    name, said = pod["metadata"]["name"], condition(pod, "PodScheduled").get("message", "")
    if node := pod["spec"].get("nodeName"):
        return name, Verdict(node)
    return name, Verdict(None, said) if _FINAL.search(said) else None
