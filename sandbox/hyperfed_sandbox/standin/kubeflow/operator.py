"""Queues each Kubeflow job that changes, reconciles it, and carries out the resulting plan."""

import time
from collections import defaultdict
from functools import partial

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.cache import REFUSED, ObjectCache, next_time
from hyperfed_sandbox.standin.kubeflow.controller import CHILD_KINDS, reconcile_training
from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.kubeflow.pod_groups import GangScheduling
from hyperfed_sandbox.standin.objects import KINDS, Key, controller_of, key_of
from hyperfed_sandbox.standin.plan import Notice
from hyperfed_sandbox.standin.workqueue import WorkQueue

_REFUSED_SECONDS = 2


class TrainingOperator:
    def __init__(self, cache: ObjectCache, *, gangs: bool) -> None:
        self._cache = cache
        self._gangs = gangs
        self._children: dict[tuple[str, Key], set[tuple[str, Key]]] = {}
        self._jobs = {kind: WorkQueue(partial(self._control, kind), 0.02) for kind in FLAVOURS}

    def changed(self, kind: str, old: Json | None, new: Json | None) -> None:
        if kind in FLAVOURS and new:
            self._jobs[kind].add(key_of(new))
        if kind == "PodGroup" and (group := new or old):
            # So a job never hears that a PodGroup which it doesn't control has entered its queue.
            self._wake_owner(group)
        if kind not in CHILD_KINDS:
            return
        if old and (job := self._wake_owner(old)):
            self._children[job].discard((kind, key_of(old)))
            if not self._children[job]:
                del self._children[job]
        if new and (job := self._wake_owner(new)):
            self._children.setdefault(job, set()).add((kind, key_of(new)))

    def _wake_owner(self, child: Json) -> tuple[str, Key] | None:
        owner = controller_of(child)
        kind = owner.get("kind", "")
        if kind not in FLAVOURS or owner["apiVersion"] != KINDS[kind][0]:
            return None
        key = key_of(child)[0], owner["name"]
        self._jobs[kind].add(key)
        return kind, key

    async def _control(self, kind: str, key: Key) -> float:
        await self._cache.until_current()
        job = self._cache[kind].get(key) if kind in self._cache else None
        children = defaultdict[str, list[Json]](list)
        for child_kind, child in self._children.get((kind, key), ()):
            children[child_kind].append(self._cache[child_kind][child])
        gang = GangScheduling(self._cache["PodGroup"].get(key)) if self._gangs else None
        plan = reconcile_training(job, children, time.time(), gang)
        failures = await self._cache.carry_out(plan)
        for write, error in failures:
            if job and write.verb == "create" and error.status in REFUSED:
                reason, message = f"FailedCreate{write.kind}", f"Error creating: {error.message}"
                await self._cache.announce([Notice(kind, job, reason, message, True)])
                return time.time() + _REFUSED_SECONDS
        return next_time(plan, failures)
