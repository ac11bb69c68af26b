"""Runs one API server with the real kube-scheduler and claim controller, for many cases in turn."""

import asyncio
from contextlib import asynccontextmanager

from hyperfed.fleet import Fleet
from hyperfed.kube import KubeClient
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.fleet_objects import cluster_objects
from hyperfed_sandbox.members import STANDIN, local_members
from hyperfed_sandbox.standin.objects import condition, path_of
from hyperfed_sandbox.standin.provision import populate
from tests.support import eventually

_NO_NODES = {"count": 0, "resources": {}, "devices": [{"class": "none.example.com"}]}


@asynccontextmanager
async def device_cluster(folder):
    """Give a DeviceCluster that has no nodes. Nothing runs its pods."""
    fleet = Fleet.model_validate({"clusters": [{"name": "dra", "nodes": [_NO_NODES]}]})
    with local_members(folder, fleet, volcano=False) as kubeconfigs:
        Sandbox(folder).kill(STANDIN)
        async with await KubeClient.open(kubeconfigs["dra"]) as client:
            yield DeviceCluster(client)


class DeviceCluster:
    def __init__(self, client):
        self.client = client

    async def load(self, cluster, *objects):
        """Create a FleetCluster's nodes, devices and tenants, and then `objects`.

        Give each case's cluster its own name, so that kube-scheduler can't mistake its nodes for
        earlier ones. It may see the objects a moment after a pod, which it then tries again.
        """
        await populate(self.client, [*cluster_objects(cluster), *objects])

    async def schedule(self, *specs):
        """Create pods in `default`, and return the node of each, or None if it stays pending."""
        pods = [{"metadata": {"generateName": "pod-"}, "spec": spec} for spec in specs]
        made = [await self.client.create(path_of("Pod", "default"), pod) for pod in pods]
        names = [pod["metadata"]["name"] for pod in made]

        async def judged():
            listed = (await self.client.get(path_of("Pod", "default")))["items"]
            found = {pod["metadata"]["name"]: pod for pod in listed}
            return all(_judged(found[name]) for name in names) and found

        found = await eventually(judged)
        return [found[name]["spec"].get("nodeName") for name in names]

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


def _judged(pod):
    said = condition(pod, "PodScheduled")
    # Until the controller has made a pod's claims, the scheduler doesn't try it at all.
    return "nodeName" in pod["spec"] or said.get("reason") in ("Unschedulable", "SchedulerError")
