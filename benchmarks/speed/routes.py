"""Sends a job to its member and watches its status, either directly or through the hub."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import NamedTuple

from hyperfed import AsyncClient
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient

_JOBS = "/apis/batch.volcano.sh/v1alpha1/namespaces/default/jobs"
_GROUP = "main"
_WATCH_SECONDS = 3600
_QUIET_SECONDS = 0.5
_RUNNING = {"status": {"state": {"phase": "Running"}, "running": 2, "minAvailable": 2}}


class Job(NamedTuple):
    name: str
    cluster: str

    @property
    def child(self) -> str:
        """Its name in the member."""
        return f"{self.name}-{_GROUP}-0"


def _spec() -> Json:
    resources = {"limits": {"cpu": "1", "nvidia.com/gpu": "1"}}
    container = {"name": "train", "image": "example.com/train:1.0", "resources": resources}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    task = {"name": "worker", "replicas": 2, "template": template}
    return {"schedulerName": "volcano", "minAvailable": 2, "tasks": [task]}


class Direct:
    """The floor. Its streams give the children's names."""

    def __init__(self, members: Mapping[str, KubeClient]) -> None:
        self._members = members

    async def submit(self, job: Job) -> None:
        kind = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}
        manifest = kind | {"metadata": {"name": job.child}, "spec": _spec()}
        await self._members[job.cluster].create(_JOBS, manifest)

    async def set_running(self, job: Job) -> None:
        await self._members[job.cluster].patch(f"{_JOBS}/{job.child}/status", _RUNNING)

    async def arrivals(self) -> list[AsyncGenerator[str]]:
        return [await self._watch(member, "ADDED") for member in self._members.values()]

    async def starts(self) -> list[AsyncGenerator[str]]:
        return [await self._watch(member, "MODIFIED") for member in self._members.values()]

    async def settle(self) -> None:
        """Wait for the work that goes on after a job has been seen."""

    async def any_child(self) -> Json:
        member = next(iter(self._members.values()))
        child: Json = (await member.get(_JOBS, {"limit": "1"}))["items"][0]
        return child

    async def clear(self) -> None:
        for member in self._members.values():
            await member.delete(_JOBS)

    async def _watch(self, member: KubeClient, change: str) -> AsyncGenerator[str]:
        now = (await member.get(_JOBS, {"limit": "1"}))["metadata"]["resourceVersion"]

        async def names() -> AsyncGenerator[str]:
            async with member.watch(_JOBS, {"resourceVersion": now}, _WATCH_SECONDS) as events:
                async for event in events:
                    if event["type"] == change:
                        yield event["object"]["metadata"]["name"]

        return names()


class Ceiling(Direct):
    """As if hub and agents cost nothing: a child of theirs, and a second watch for the agent's."""

    def __init__(self, members: Mapping[str, KubeClient], child: Json) -> None:
        super().__init__(members)
        self._child = child

    async def submit(self, job: Job) -> None:
        marks = {key: self._child["metadata"][key] for key in ("labels", "annotations")}
        manifest = {key: self._child[key] for key in ("apiVersion", "kind", "spec")}
        manifest["metadata"] = marks | {"name": job.child}
        await self._members[job.cluster].create(_JOBS, manifest)

    async def arrivals(self) -> list[AsyncGenerator[str]]:
        return await super().arrivals() + await super().arrivals()

    async def starts(self) -> list[AsyncGenerator[str]]:
        return await super().starts() + await super().starts()


class Federated(Direct):
    def __init__(self, members: Mapping[str, KubeClient], hub: AsyncClient) -> None:
        super().__init__(members)
        self._hub = hub

    async def submit(self, job: Job) -> None:
        kind = {"apiVersion": "training.volcano.sh/v1alpha1", "kind": "HyperJob"}
        group = {"name": _GROUP, "replicas": 1, "clusterNames": [job.cluster]}
        spec = {"replicatedJobs": [group | {"templateSpec": _spec()}]}
        await self._hub.apply(kind | {"metadata": {"name": job.name}, "spec": spec})

    async def starts(self) -> list[AsyncGenerator[str]]:
        now = await self._version()

        async def names() -> AsyncGenerator[str]:
            async with aclosing(self._hub.watch("hyperjob", resource_version=now)) as events:
                async for event in events:
                    for child in event.resource.status.children:
                        if child.phase == "Running":
                            yield child.name

        return [names()]

    async def settle(self) -> None:
        last = None
        while last != (last := await self._version()):
            await asyncio.sleep(_QUIET_SECONDS)

    async def _version(self) -> str:
        """It moves with every write of the hub."""
        return (await self._hub.list("namespace")).resource_version
