"""Serves the tree of a stored workload or flow: its children, tasks and pods."""

import asyncio

import orjson

from hyperfed import marks
from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import HYPERJOB, JOB_TEMPLATE, JOBFLOW, VCJOB
from hyperfed.trees import Node
from hyperfed.trees.arrays import array_tree
from hyperfed.trees.flows import flow_tree
from hyperfed.v1 import tree_pb2 as pb
from hyperfed.v1 import tree_pb2_grpc as pb_grpc
from hyperfed_hub.model.records import Placement
from hyperfed_hub.status.live_tree import live_tree
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.api.pod_status import observe_pods
from hyperfed_services.api.views import Views
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind, task_job

_STEPS_AT_ONCE = 16


class Trees(pb_grpc.TreeServiceServicer):
    def __init__(
        self, listers: Listers, views: Views, leaders: LeaderClient, proxy: AgentProxy, clock: Clock
    ) -> None:
        self._clock = clock
        self._listers, self._views, self._leaders, self._proxy = listers, views, leaders, proxy

    async def Tree(self, request: pb.TreeRequest, context: Context) -> pb.TreeResponse:
        return pb.TreeResponse(tree=await self.as_json(request))

    async def as_json(self, request: pb.TreeRequest) -> bytes:
        listers = self._listers
        kind, name = (
            find_kind(request.kind, listers),
            (request.namespace or "default", request.name),
        )
        if not kind.runs:
            raise InvalidError(f"a {kind.key} is no workload, so it has no tree")
        if not request.name:
            raise InvalidError(f"the name of the {kind.key} is missing")
        details = await self._views.describe([find(listers, kind, name)])
        # Read again, so that the object, its status and its placement have one revision.
        stored = find(listers, kind, name)
        build = self._of_flow if kind is JOBFLOW else self._of_workload
        build = self._of_array if stored.array else build
        root = await build(stored, self._views.full(stored, details), request.pods)
        return await asyncio.to_thread(lambda: orjson.dumps(root.to_json()))

    async def _of_workload(self, stored: Stored, obj: Json, pods: bool) -> Node:
        listers, workload = self._listers, stored.workload
        assert workload
        placement = listers.placements.get(stored.uid) or Placement(stored.uid, workload.namespace)
        proxy = self._proxy if pods else None
        observed = await observe_pods(
            placement, listers.revision, self._leaders, proxy, self._clock
        )
        return await asyncio.to_thread(live_tree, obj, workload, placement, observed)

    async def _of_array(self, stored: Stored, obj: Json, pods: bool) -> Node:
        listed = obj["status"]["array"].get("tasks", ())
        jobs = [job for t in listed if (job := task_job(self._listers, stored, t["index"]))]
        details = await self._views.describe(jobs)
        trees = (self._of_workload(job, self._views.full(job, details), pods) for job in jobs)
        return await asyncio.to_thread(array_tree, obj, await asyncio.gather(*trees))

    async def _of_flow(self, stored: Stored, obj: Json, pods: bool) -> Node:
        objects, (namespace, name) = self._listers.objects, stored.name
        templates = {key: template.object for key, template in objects[JOB_TEMPLATE].items()}
        jobs = {}
        for step in obj["status"]["steps"]:
            kind = HYPERJOB if step.get("kind") == HYPERJOB.name else VCJOB
            job = objects[kind].get((namespace, step.get("job", "")))
            if (
                job
                and job.workload
                and job.workload.labels.get(marks.FLOW) == f"{namespace}.{name}"
            ):
                jobs[step["name"]] = job
        details = await self._views.describe(list(jobs.values()))
        live: dict[str, Node] = {}
        for start in range(0, len(jobs), _STEPS_AT_ONCE):
            batch = list(jobs)[start : start + _STEPS_AT_ONCE]
            trees = (
                self._of_workload(jobs[s], self._views.full(jobs[s], details), pods) for s in batch
            )
            live.update(zip(batch, await asyncio.gather(*trees), strict=True))
        return await asyncio.to_thread(flow_tree, obj, templates, live)
