"""Models a member cluster in memory, under the real agent's core, driver, journal and stream.

To the hub it is a real agent, and one process can run a thousand of them.
"""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed.v1.gateway_pb2 import Report
from hyperfed.v1.member_pb2 import MemberInfo, Node
from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.connection.stream import HubConnection
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Job, Pod, Ref
from hyperfed_agent.core.requests import Request
from hyperfed_agent.core.resources import DEPENDENCIES, NAMESPACE, QUEUE
from hyperfed_agent.core.state.index import WATCHED
from hyperfed_agent.driver import Driver
from hyperfed_agent.election.election import Election
from hyperfed_agent.journal.local import Journal
from hyperfed_agent.queries import Dispatcher
from hyperfed_agent.queries.admission import answer_admission
from hyperfed_agent.queries.failures import FailureLog

POOL = "example.com/pool"
"""The label of a node pool, which a job may select."""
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
class _Job:
    source: bytes
    pool: str
    seen: Job | None = None
    pods: list[Pod] = field(default_factory=list)


def running_pod(job: Json, name: str, host: str, spec: Json) -> Json:
    metadata = job["metadata"]
    owner = {"apiVersion": vcjob.TYPE.api_version, "kind": "Job", "name": metadata["name"]}
    state = {"running": {"startedAt": "2030-01-01T00:00:00Z"}}
    container = {"name": "trainer", "ready": True, "restartCount": 0, "state": state}
    return {
        "metadata": {
            "namespace": metadata["namespace"],
            "name": name,
            "labels": {vcjob.TASK_LABEL: "worker", vcjob.JOB_LABEL: metadata["name"]},
            "ownerReferences": [owner | {"uid": metadata["uid"], "controller": True}],
        },
        "spec": spec | {"nodeName": host},
        "status": {"phase": "Running", "containerStatuses": [container]},
    }


class Member(Driver, ABC):
    """It answers the driver's requests itself. A job has one task, whose pods run at once.

    A subclass stands in for the cluster's scheduler, with `_bind` and `_release`.
    """

    INFO = MemberInfo(
        kubernetes_version="v1.34.0", kinds=[f"{vcjob.TYPE.api_version}/{vcjob.TYPE.kind}"]
    )

    def __init__(
        self, name: str, tally: Tally, nodes: Iterable[Node], namespaces: Iterable[str]
    ) -> None:
        self.name, self._tally = name, tally
        self.jobs: dict[Ref, _Job] = {}
        self._dependencies: dict[Ref, Json] = {}
        self._uids = itertools.count()
        self._all_nodes, self._namespaces = list(nodes), list(namespaces)
        self._journal = Journal(Path(":memory:"))
        self.restart_agent()

    def restart_agent(self) -> None:
        """Make an agent that has only its journal, and show it what the cluster has."""
        name, journal = self.name, self._journal
        super().__init__(Core(name, journal.load()), journal, _NO_CLIENT, _NO_ELECTION)
        for node in self._all_nodes:
            self.core.node_changed(None, node)
        for ref, dependency in self._dependencies.items():
            self._dependency_changed(ref.type, None, dependency)
        for kept in self.jobs.values():
            self.core.job_changed(None, kept.seen)
            for pod in kept.pods:
                self.core.pod_changed(None, pod)
        for kind, word in (*((NAMESPACE, each) for each in self._namespaces), (QUEUE, "default")):
            fixture = {"metadata": {"name": word, "uid": word}}
            self.core.object_changed(None, readers.read_object_info(name, kind, fixture))
        self.core.kind_changed(vcjob.TYPE, WATCHED)
        self.core.member_changed(self.INFO, True)

    @abstractmethod
    def _bind(self, spec: Json) -> str | None:
        """Take a node for a pod, if there is one."""

    @abstractmethod
    def _release(self, pod: Pod, pool: str) -> None:
        """Give back the node that a pod took."""

    def _add_pod(self, pod: Pod) -> Pod:
        """Show a bound pod to the agent, and return it as it was shown."""
        self.core.pod_changed(None, pod)
        return pod

    def _remove_pod(self, pod: Pod) -> None:
        self.core.pod_changed(pod, None)

    def _dependency_changed(self, kind: Ref, old: Json | None, new: Json | None) -> None:
        read = partial(readers.read_object_info, self.name, kind)
        self.core.object_changed(read(old) if old else None, read(new) if new else None)

    async def serve(self, hub: str, credential: str, ca_pem: str) -> None:
        me = Identity(self.name, credential, ca_pem, self.name, "")
        failures = FailureLog(self.core, _NO_CLIENT).answer
        dispatcher = Dispatcher(
            {"failures": failures, "admission": partial(answer_admission, self)}
        )
        await asyncio.gather(
            self.run(), HubConnection([hub], me, False, self, _NO_ELECTION, dispatcher).run()
        )

    async def next_report(self) -> list[Report]:
        """Real agents have a CPU each. If all these reported at once, none would hear the hub."""
        async with self._tally.reporting:
            await asyncio.sleep(0)
        return await super().next_report()

    async def _send_as_leader(self, request: Request) -> Json:
        ref, kept = request.ref, self.jobs.get(request.ref)
        if request.verb == "list":
            return {"items": []}
        if ref.kind in DEPENDENCIES:
            return self._keep_dependency(request)
        if request.verb in ("create", "dry-run"):
            if kept:
                raise KubeError(409, "AlreadyExists", f"{ref} already exists")
            return self._create(ref, request.body) if request.verb == "create" else request.body
        if not kept:
            raise KubeError(404, "NotFound", f"{ref} not found", {"name": ref.name})
        if request.verb == "delete":
            self._delete(ref, kept)
        elif request.verb != "get":
            raise NotImplementedError(f"the benchmark's members can't {request.verb}")
        return cast(Json, orjson.loads(kept.source))

    def _keep_dependency(self, request: Request) -> Json:
        ref, known = request.ref, self._dependencies.get(request.ref)
        if request.verb == "create":
            known = self._dependencies[ref] = self._with_uid(request.body)
            self._dependency_changed(ref.type, None, known)
        elif known is None:
            raise KubeError(404, "NotFound", f"{ref} not found", {"name": ref.name})
        elif request.verb == "delete":
            del self._dependencies[ref]
            self._dependency_changed(ref.type, known, None)
        return known

    def _new_uid(self) -> str:
        return f"{self.name}-{next(self._uids)}"

    def _with_uid(self, obj: Json) -> Json:
        return obj | {"metadata": obj["metadata"] | {"uid": self._new_uid()}}

    def _create(self, ref: Ref, body: Json) -> Json:
        job = self._with_uid(body)
        [task] = job["spec"]["tasks"]
        spec, tally = task["template"]["spec"], self._tally
        kept = self.jobs[ref] = _Job(orjson.dumps(job), spec.get("nodeSelector", {}).get(POOL, ""))
        self._show(kept, "Running", {"Running": task["replicas"]})
        like = readers.read_pod(running_pod(job, "", "any", spec))
        for index in range(task["replicas"]):
            if (node := self._bind(spec)) is None:
                raise RuntimeError(f"the hub gave {self.name} a job that it has no room for")
            name = f"{ref.name}-worker-{index}"
            kept.pods.append(self._add_pod(like._replace(name=name, node=node)))
        tally.created[ref] += 1
        tally.running[kept.pool] += 1
        tally.homes[ref] = self
        tally.changed.set()
        return job

    def _show(self, kept: _Job, phase: str, counts: Json) -> None:
        status = {"state": {"phase": phase}, "taskStatusCount": {"worker": {"phase": counts}}}
        old, kept.seen = (
            kept.seen,
            vcjob.read(self.name, orjson.loads(kept.source) | {"status": status}),
        )
        self.core.job_changed(old, kept.seen)
        self.wake()

    def _vacate(self, kept: _Job) -> None:
        self._tally.running[kept.pool] -= 1
        while kept.pods:
            self._release(kept.pods[-1], kept.pool)
            self._remove_pod(kept.pods.pop())

    def _delete(self, ref: Ref, kept: _Job) -> None:
        assert kept.seen
        if kept.pods:
            self._tally.interrupted += 1
            self._vacate(kept)
        del self.jobs[ref], self._tally.homes[ref]
        self.core.job_deleted(kept.seen)
        self.core.job_changed(kept.seen, None)
        self._tally.changed.set()

    def finish(self, ref: Ref) -> None:
        kept = self.jobs[ref]
        self._show(kept, "Completed", {"Succeeded": len(kept.pods)})
        self._vacate(kept)

    def turn_pod(self, ref: Ref) -> None:
        """One of the job's pods is replaced by a pending one or, the next time, gets going."""
        if pods := self.jobs[ref].pods:
            self._remove_pod(old := pods[0])
            state = "pending" if old.state == "running" else "running"
            pods[0] = self._add_pod(old._replace(state=state))
            self.wake()
