"""Runs Kueue for one member: takes each of its decisions in turn whenever anything changes."""

import math
import time
from collections.abc import Iterator

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient
from hyperfed_sandbox.standin.cache import ObjectCache, next_time
from hyperfed_sandbox.standin.kueue import jobs, upkeep
from hyperfed_sandbox.standin.kueue.jobsets import JOBSET, TRAINJOB
from hyperfed_sandbox.standin.kueue.scheduler import Objects, schedule
from hyperfed_sandbox.standin.kueue.workloads import JOB_UID
from hyperfed_sandbox.standin.objects import KUEUE_KINDS, Key, controller_of, header_of
from hyperfed_sandbox.standin.plan import Plan
from hyperfed_sandbox.standin.trainer.runtimes import RUNTIME_KINDS, runtime_key
from hyperfed_sandbox.standin.workqueue import WorkQueue

_EVERYTHING = ("", "")
_OPTIONAL = (JOBSET, TRAINJOB, *RUNTIME_KINDS)
"""A member may lack their CRDs."""


class Kueue:
    def __init__(
        self, client: KubeClient, integrations: list[str], pods_ready_seconds: float
    ) -> None:
        self.kinds = [kind for kind in jobs.KINDS if header_of(kind)["kind"] in integrations]
        """Those that it manages."""
        self._pods_ready_seconds = pods_ready_seconds
        self._work = WorkQueue(self._decide, 0.05)
        watched = (*KUEUE_KINDS, "Namespace", "PriorityClass", *set(self.kinds) - set(_OPTIONAL))
        self._cache = ObjectCache(client, watched, lambda *_: self._work.add(_EVERYTHING))

    @property
    def ready(self) -> bool:
        return self._cache.current

    async def run(self) -> None:
        await self._cache.run(_OPTIONAL)

    def with_defaults(self, kind: str, namespace: str, obj: Json) -> Json:
        # Only the outermost job is queued, and a TrainJob's batch Jobs belong to its JobSet.
        owner = controller_of(obj).get("kind")
        if owner in self.kinds or (owner == JOBSET and TRAINJOB in self.kinds):
            return obj
        has_default = (namespace, "default") in self._cache["LocalQueue"]
        return jobs.defaults(jobs.Job(kind, obj), has_default)

    async def _decide(self, _: Key) -> float:
        wake_at = math.inf
        for step in (self._workloads, self._jobs, self._schedule, self._queues):
            await self._cache.until_current()
            plan = step(time.time())
            wake_at = min(wake_at, next_time(plan, await self._cache.carry_out(plan)))
        return wake_at

    def _named(self, kind: str) -> dict[str, Json]:
        return {name: obj for (_, name), obj in self._cache[kind].items()}

    def _objects(self) -> Objects:
        named = map(self._named, ("ClusterQueue", "Cohort", "ResourceFlavor", "Namespace"))
        return Objects(list(self._cache["Workload"].values()), self._cache["LocalQueue"], *named)

    def _workloads(self, now: float) -> Plan:
        return upkeep.reconcile_workloads(self._objects(), self._pods_ready_seconds, now)

    def _jobs(self, now: float) -> Plan:
        kinds = ("ResourceFlavor", "WorkloadPriorityClass", "PriorityClass")
        context, workloads = (
            jobs.Context(*map(self._named, kinds)),
            self._cache["Workload"].values(),
        )
        by_job = {(each["metadata"].get("labels") or {}).get(JOB_UID): each for each in workloads}
        plans = [
            jobs.reconcile_job(job, by_job.get(job.obj["metadata"]["uid"]), context, now)
            for job in self._managed()
        ]
        return Plan().then(*(write for plan in plans for step in plan.steps for write in step))

    def _managed(self) -> Iterator[jobs.Job]:
        for kind in self.kinds:
            for obj in self._all(kind).values():
                if kind != TRAINJOB:
                    yield jobs.Job(kind, obj)
                    continue
                runtime_kind, key = runtime_key(obj)
                if runtime := self._all(runtime_kind).get(key):
                    yield jobs.Job(kind, obj, runtime)

    def _all(self, kind: str) -> dict[Key, Json]:
        return self._cache[kind] if kind in self._cache else {}  # noqa: SIM401 - it is no dict

    def _schedule(self, now: float) -> Plan:
        return schedule(self._objects(), now)

    def _queues(self, now: float) -> Plan:
        return upkeep.report_queues(self._objects(), now)
