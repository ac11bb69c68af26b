"""A cluster in memory under the agent's own core, driver, journal and stream."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import orjson

from benchmarks.scale import objects
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed.v1.gateway_pb2 import Report
from hyperfed.v1.member_pb2 import MemberInfo
from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.connection.stream import HubConnection
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Job, Pod, Ref
from hyperfed_agent.core.requests import Request
from hyperfed_agent.core.resources import NAMESPACE, QUEUE
from hyperfed_agent.core.state.index import WATCHED
from hyperfed_agent.driver import Driver
from hyperfed_agent.election.election import Election
from hyperfed_agent.journal.local import Journal
from hyperfed_agent.queries import Dispatcher
from hyperfed_agent.queries.failures import FailureLog

_NO_CLIENT, _NO_ELECTION = cast(KubeClient, None), cast(Election, None)


@dataclass
class Tally:
    """What the members have seen, all together."""

    created: Counter[Ref] = field(default_factory=Counter)
    running: Counter[str] = field(default_factory=Counter)
    """Jobs, by pool."""
    interrupted: int = 0
    """Jobs that were deleted while they ran."""
    homes: dict[Ref, "Member"] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    reporting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()


@dataclass(slots=True)
class _Held:
    source: bytes
    pool: str
    seen: Job | None = None
    pods: list[Pod] = field(default_factory=list)


class Member(Driver):
    """It answers the driver's requests itself. A pod takes a whole node, and runs at once."""

    def __init__(self, name: str, tally: Tally) -> None:
        journal = Journal(Path(":memory:"))
        super().__init__(Core(name, journal.load()), journal, _NO_CLIENT, _NO_ELECTION)
        self.name, self._tally = name, tally
        self.jobs: dict[Ref, _Held] = {}
        self._uids = itertools.count()
        self._free: dict[str, list[str]] = {objects.BUSY: [], objects.SPARE: []}
        for index in range(objects.NODES):
            node = readers.read_node(objects.node(f"{name}-node-{index}", index))
            self._free[node.labels[objects.POOL]].append(node.name)
            self.core.node_changed(None, node)
        spaces = [(NAMESPACE, space) for space in (*objects.TEAMS, objects.PROBES)]
        for kind, word in (*spaces, (QUEUE, "default")):
            fixture = {"metadata": {"name": word, "uid": word}}
            self.core.object_changed(None, readers.read_object_info(name, kind, fixture))
        self.core.kind_changed(vcjob.TYPE, WATCHED)
        kinds = [f"{vcjob.TYPE.api_version}/{vcjob.TYPE.kind}"]
        self.core.member_changed(MemberInfo(kubernetes_version="v1.34.0", kinds=kinds), True)

    async def serve(self, hub: str, credential: str, ca_pem: str) -> None:
        me = Identity(self.name, credential, ca_pem, self.name, "")
        dispatcher = Dispatcher({"failures": FailureLog(self.core, _NO_CLIENT).answer})
        await asyncio.gather(
            self.run(), HubConnection([hub], me, False, self, _NO_ELECTION, dispatcher).run()
        )

    async def next_report(self) -> list[Report]:
        """Real agents have a CPU each. If all these reported at once, none would hear the hub."""
        async with self._tally.reporting:
            await asyncio.sleep(0)
        return await super().next_report()

    async def _send_as_leader(self, request: Request) -> Json:
        ref, held = request.ref, self.jobs.get(request.ref)
        if request.verb == "list":
            return {"items": []}
        if request.verb in ("create", "dry-run"):
            if held:
                raise KubeError(409, "AlreadyExists", f"{ref} already exists")
            return self._create(ref, request.body) if request.verb == "create" else request.body
        if not held:
            raise KubeError(404, "NotFound", f"{ref} not found", {"name": ref.name})
        if request.verb == "delete":
            self._delete(ref, held)
        elif request.verb != "get":
            raise NotImplementedError(f"the benchmark's members can't {request.verb}")
        return cast(Json, orjson.loads(held.source))

    def _create(self, ref: Ref, body: Json) -> Json:
        job = body | {"metadata": body["metadata"] | {"uid": f"{self.name}-{next(self._uids)}"}}
        [task] = job["spec"]["tasks"]
        spec, tally = task["template"]["spec"], self._tally
        held = self.jobs[ref] = _Held(orjson.dumps(job), spec["nodeSelector"][objects.POOL])
        if len(free := self._free[held.pool]) < task["replicas"]:
            raise RuntimeError(f"the hub gave {self.name} a job that it has no room for")
        self._show(held, "Running", {"Running": task["replicas"]})
        like = readers.read_pod(objects.running_pod(job, "", free[-1], spec))
        for index in range(task["replicas"]):
            held.pods.append(like._replace(name=f"{ref.name}-worker-{index}", node=free.pop()))
            self.core.pod_changed(None, held.pods[-1])
        tally.created[ref] += 1
        tally.running[held.pool] += 1
        tally.homes[ref] = self
        tally.changed.set()
        return job

    def _show(self, held: _Held, phase: str, counts: Json) -> None:
        status = {"state": {"phase": phase}, "taskStatusCount": {"worker": {"phase": counts}}}
        old, held.seen = (
            held.seen,
            vcjob.read(self.name, orjson.loads(held.source) | {"status": status}),
        )
        self.core.job_changed(old, held.seen)
        self.wake()

    def _vacate(self, held: _Held) -> None:
        self._tally.running[held.pool] -= 1
        while held.pods:
            self._free[held.pool].append(held.pods[-1].node)
            self.core.pod_changed(held.pods.pop(), None)

    def _delete(self, ref: Ref, held: _Held) -> None:
        assert held.seen
        if held.pods:
            self._tally.interrupted += 1
            self._vacate(held)
        del self.jobs[ref], self._tally.homes[ref]
        self.core.job_deleted(held.seen)
        self.core.job_changed(held.seen, None)
        self._tally.changed.set()

    def finish(self, ref: Ref) -> None:
        held = self.jobs[ref]
        self._show(held, "Completed", {"Succeeded": len(held.pods)})
        self._vacate(held)

    def turn_pod(self, ref: Ref) -> None:
        """One of the job's pods is replaced by a pending one or, the next time, gets going."""
        if pods := self.jobs[ref].pods:
            old = pods[0]
            pods[0] = old._replace(state="pending" if old.state == "running" else "running")
            self.core.pod_changed(old, None)
            self.core.pod_changed(None, pods[0])
            self.wake()
