"""Queues each TrainJob and JobSet that changes, reconciles it, and carries out the plan."""

import math
import time
from functools import partial

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.cache import REFUSED, ObjectCache, next_time
from hyperfed_sandbox.standin.objects import Key, controller_of, key_of
from hyperfed_sandbox.standin.plan import Notice, Plan
from hyperfed_sandbox.standin.trainer.jobsets import reconcile_jobset
from hyperfed_sandbox.standin.trainer.runtimes import RUNTIME_KINDS, runtime_key
from hyperfed_sandbox.standin.trainer.trainjobs import reconcile_trainjob
from hyperfed_sandbox.standin.workqueue import WorkQueue

TRAINER_KINDS = ("TrainJob", "JobSet", "BatchJob", *RUNTIME_KINDS)

_FAILURES = {"TrainJob": "TrainJobResourcesCreationFailed", "JobSet": "JobCreationFailed"}
_REFUSED_SECONDS = 2


class TrainerOperator:
    def __init__(self, cache: ObjectCache) -> None:
        self._cache = cache
        self._queues = {kind: WorkQueue(partial(self._control, kind), 0.02) for kind in _FAILURES}

    def changed(self, kind: str, old: Json | None, new: Json | None) -> None:
        if kind in self._queues and new:
            self._queues[kind].add(key_of(new))
        if kind in RUNTIME_KINDS:
            for key in self._all("TrainJob"):
                self._queues["TrainJob"].add(key)
        # An object that an earlier one of the same name left behind wakes its successor too.
        owner = controller_of(child) if (child := new or old) else {}
        if child and (queue := self._queues.get(owner.get("kind", ""))):
            queue.add((key_of(child)[0], owner["name"]))

    def runtime_of(self, trainjob: Json) -> Json | None:
        """It comes from the cache, as it does for Trainer's webhook."""
        kind, key = runtime_key(trainjob)
        return self._all(kind).get(key)

    def _all(self, kind: str) -> dict[Key, Json]:
        return self._cache[kind] if kind in self._cache else {}  # noqa: SIM401 - it is no dict

    def _decide(self, kind: str, obj: Json) -> Plan:
        def find(wanted: str, name: str) -> Json | None:
            return self._all(wanted).get((key_of(obj)[0], name))

        if kind == "TrainJob":
            return reconcile_trainjob(obj, self.runtime_of(obj), find, time.time())
        uid = obj["metadata"]["uid"]
        owned = [
            job for job in self._all("BatchJob").values() if controller_of(job).get("uid") == uid
        ]
        return reconcile_jobset(obj, owned, find, time.time())

    async def _control(self, kind: str, key: Key) -> float:
        await self._cache.until_current()
        if not (obj := self._all(kind).get(key)):
            return math.inf
        plan = self._decide(kind, obj)
        failures = await self._cache.carry_out(plan)
        for write, error in failures:
            if write.verb == "create" and error.status in REFUSED:
                await self._cache.announce(
                    [Notice(kind, obj, _FAILURES[kind], error.message, True)]
                )
                return time.time() + _REFUSED_SECONDS
        return next_time(plan, failures)
