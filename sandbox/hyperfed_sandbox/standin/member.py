"""Simulates one member: passes its changes to the controllers' decisions, and runs their plans."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_sandbox.standin.cache import REFUSED, Failures, ObjectCache, next_time
from hyperfed_sandbox.standin.compute_domains import DOMAIN_KINDS, ComputeDomainController
from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.kubeflow.operator import TrainingOperator
from hyperfed_sandbox.standin.node.commands import Commands, has_command
from hyperfed_sandbox.standin.node.kubelet import sync_pod
from hyperfed_sandbox.standin.node.output import Outputs
from hyperfed_sandbox.standin.node.pod_names import PodNames
from hyperfed_sandbox.standin.objects import (
    COSCHEDULING,
    KINDS,
    Key,
    deleting,
    ended,
    key_of,
    owning_job,
    path_of,
    status_of,
)
from hyperfed_sandbox.standin.plan import Notice, Plan
from hyperfed_sandbox.standin.scheduling import handover
from hyperfed_sandbox.standin.scheduling.nodes import Node
from hyperfed_sandbox.standin.scheduling.pod_info import PodInfo
from hyperfed_sandbox.standin.trainer.operator import TRAINER_KINDS, TrainerOperator
from hyperfed_sandbox.standin.volcano import plugins
from hyperfed_sandbox.standin.volcano.job_controller import JobContext, reconcile_job
from hyperfed_sandbox.standin.volcano.job_volumes import CLAIM
from hyperfed_sandbox.standin.volcano.policies import Eviction
from hyperfed_sandbox.standin.volcano.queues import children_of, queue_of, reconcile_queue
from hyperfed_sandbox.standin.volcano.scheduler import schedule
from hyperfed_sandbox.standin.workqueue import WorkQueue

_CHILDREN = ("Pod", "PodGroup", *plugins.OBJECT_KINDS)
_VOLCANOS = ("Namespace", "Job", "Queue", "Command", CLAIM, *_CHILDREN)
_EVERYTHING = ("", "")
_SETTLE_SECONDS = 2
_SCHEDULE_PERIOD = 1
"""Volcano's scheduling period. It is used only when an operator waits for its PodGroup."""


class Member:
    def __init__(
        self,
        client: KubeClient,
        *,
        volcano: bool,
        names: PodNames | None = None,
        operator_gangs: bool = False,
        real_scheduler: bool = False,
    ) -> None:
        """With `names`, pods' commands really run. `operator_gangs` is the operator's gang flag."""
        self._client = client
        self._volcano = volcano
        self._real_scheduler = real_scheduler
        kinds = ("Node", *_VOLCANOS) if volcano else ("Node", "Pod")
        self._cache = ObjectCache(client, kinds, self._changed)
        self.outputs = Outputs(has_command) if names else Outputs()
        self._pod_infos: dict[Key, PodInfo] = {}
        self._nodes: dict[Key, Node] = {}
        self._hosted = defaultdict[str, set[Key]](set)
        self._held: set[Key] = set()
        """Pods on nodes that don't start until kube-scheduler has bound the rest of their gang."""
        self._children: dict[Key, set[tuple[str, Key]]] = {}
        self._evictions: dict[Key, list[Eviction]] = {}
        self._refusals = Counter[str]()
        self._training = TrainingOperator(self._cache, gangs=operator_gangs)
        self.trainer = TrainerOperator(self._cache)
        self._domains = ComputeDomainController(self._cache)
        self._kubelet = WorkQueue(self._sync_pod)
        self.commands = names and Commands(client, self.outputs, names, self._kubelet.add)
        self._jobs = WorkQueue(self._control_job, 0.02)
        self._queues = WorkQueue(self._control_queue, 0.1)
        self._scheduler = WorkQueue(self._schedule, _SCHEDULE_PERIOD if operator_gangs else 0.05)

    @property
    def ready(self) -> bool:
        return self._cache.current

    async def run(self) -> None:
        jobs = (*FLAVOURS, *TRAINER_KINDS, *COSCHEDULING) if self._volcano else ()
        await self._cache.run((*jobs, *(DOMAIN_KINDS if self._real_scheduler else ())))

    def pod(self, namespace: str, name: str) -> Json | None:
        return self._cache["Pod"].get((namespace, name))

    async def reported_pod(self, namespace: str, name: str) -> Json | None:
        """The pod with the status that its kubelet is writing, which others may have seen first."""
        await self._kubelet.settle((namespace, name), _SETTLE_SECONDS)
        return self.pod(namespace, name)

    def namespace(self, name: str) -> Json | None:
        return self._cache["Namespace"].get(("", name))

    async def read_queues(self) -> dict[str, Json]:
        """Read the Queues from the API server, since the cache may lack a new one."""
        found = await self._client.get(path_of("Queue"))
        return {key_of(queue)[1]: queue for queue in found["items"]}

    async def check_template(self, template: Json) -> str:
        """Why a pod template is invalid, or "". A dry run stands in for Volcano's own checks."""
        obj = {"metadata": {"name": "task"}, "template": template}
        try:
            await self._client.create("/api/v1/namespaces/default/podtemplates", obj, dry_run=True)
        except KubeError as error:
            if error.status in (400, 422):
                return error.message
        return ""

    def _known_queues(self) -> dict[str, Json]:
        return {name: queue for (_, name), queue in self._cache["Queue"].items()}

    def _changed(self, kind: str, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        key = key_of(obj)
        if kind == "Pod" and (node := obj["spec"].get("nodeName")):
            (self._hosted[node].add if new else self._hosted[node].discard)(key)
            self.outputs.pod_changed(old, new)
            self._kubelet.add(key)
            while self._held:
                self._kubelet.add(self._held.pop())
        elif kind == "Node":
            for pod in self._hosted.get(key[1], ()):
                self._kubelet.add(pod)
        self._domains.changed(kind)
        if self._volcano:
            self._tell_scheduler(kind, key, new)
            self._tell_controllers(kind, obj, new is None)
            self._training.changed(kind, old, new)
            self.trainer.changed(kind, old, new)
            if kind in _CHILDREN:
                self._track_child(kind, old, new)

    def _tell_scheduler(self, kind: str, key: Key, new: Json | None) -> None:
        if kind == "Pod":
            before = self._pod_infos.pop(key, None)
            if new:
                self._pod_infos[key] = PodInfo.of(new)
            if before == self._pod_infos.get(key):
                return
        elif kind == "Node":
            self._nodes.pop(key, None)
            if new:
                self._nodes[key] = Node(new)
        elif kind not in ("PodGroup", "Queue", *COSCHEDULING):
            return
        self._scheduler.add(_EVERYTHING)

    def _tell_controllers(self, kind: str, obj: Json, gone: bool) -> None:
        if kind == "Job":
            self._jobs.add(key_of(obj))
            if gone:
                self._refusals.pop(obj["metadata"]["uid"], None)
        elif kind == "PodGroup":
            self._queues.add(("", queue_of(obj)))
        elif kind == CLAIM:
            for key, job in self._cache["Job"].items():
                if key[0] == key_of(obj)[0] and job["spec"].get("volumes"):
                    self._jobs.add(key)
        elif kind == "Command" and (target := _target(obj)):
            (self._queues if target[0] == "Queue" else self._jobs).add(target[1])
        elif kind == "Queue":
            self._queues.add(key_of(obj))
            for child in children_of(key_of(obj)[1], self._known_queues()):
                self._queues.add(key_of(child))
            for key, job in self._cache["Job"].items():
                if "status" not in job:
                    self._jobs.add(key)

    def _track_child(self, kind: str, old: Json | None, new: Json | None) -> None:
        if old and (job := _job_key(old)):
            self._children[job].discard((kind, key_of(old)))
            if not self._children[job]:
                del self._children[job]
            if kind == "Pod" and new is None:
                self._evictions.setdefault(job, []).append(Eviction(old, time.time()))
            self._jobs.add(job)
        if new and (job := _job_key(new)):
            self._children.setdefault(job, set()).add((kind, key_of(new)))
            self._jobs.add(job)

    async def _sync_pod(self, key: Key) -> float:
        def decide(now: float) -> Plan:
            pod = self._cache["Pod"].get(key)
            if pod and self._awaits_gang(pod):
                self._held.add(key)
                return Plan()
            command = self.commands.follow(key, pod) if self.commands else None
            if pod is None:
                return Plan()
            node = self._cache["Node"].get(("", pod["spec"].get("nodeName")))
            return sync_pod(pod, node, now, command)

        return next_time(*await self._decide(decide))

    def _awaits_gang(self, pod: Json) -> bool:
        started = "startTime" in status_of(pod) or ended(pod)
        unstarted = self._real_scheduler and not started and not deleting(pod)
        if not (unstarted and (gang := handover.gang_of(pod)) and gang[0] in self._cache):
            return False
        siblings = (p for p in self._cache["Pod"].values() if handover.gang_of(p) == gang)
        return handover.awaits_siblings(siblings, self._cache[gang[0]].get(gang[1], {}))

    async def _schedule(self, _: Key) -> float:
        def decide(now: float) -> Plan:
            queues, groups = self._known_queues(), self._cache["PodGroup"].values()
            cogroups = {k: self._cache[k].values() for k in COSCHEDULING if k in self._cache}
            infos = list(self._pod_infos.values())
            if not self._cache.has_crd("PodGroup"):
                # Nobody binds the pods that ask for Volcano where it isn't installed.
                infos = [info for info in infos if info.node or not info.ours]
            return schedule(
                self._nodes.values(),
                infos,
                groups,
                queues,
                now,
                cogroups,
                real_scheduler=self._real_scheduler,
            )

        return next_time(*await self._decide(decide))

    async def _control_queue(self, key: Key) -> float:
        def decide(now: float) -> Plan:
            groups = [g for g in self._cache["PodGroup"].values() if queue_of(g) == key[1]]
            commands = self._commands("Queue", key)
            return reconcile_queue(key[1], self._known_queues(), groups, commands, now)

        return next_time(*await self._decide(decide))

    async def _control_job(self, key: Key) -> float:
        await self._cache.until_current()
        job = self._cache["Job"].get(key)
        uid = job["metadata"]["uid"] if job else ""
        children: dict[str, list[Json]] = {}
        for kind, child in sorted(self._children.get(key, ())):
            children.setdefault(kind, []).append(self._cache[kind][child])
        context = JobContext(
            children=children,
            commands=self._commands("Job", key),
            evictions=list(self._evictions.get(key, ())),
            queue_exists=job is not None and ("", queue_of(job)) in self._cache["Queue"],
            refusals=self._refusals[uid],
            volume_claims={name for space, name in self._cache[CLAIM] if space == key[0]},
        )
        plan = reconcile_job(job, context, time.time())
        failures = await self._cache.carry_out(plan)
        if not failures:
            self._refusals.pop(uid, None)
            self._forget_evictions(key, context.evictions, plan)
        refused = [(write, error) for write, error in failures if error.status in REFUSED]
        if job is None or not refused:
            return next_time(plan, failures)
        write, error = refused[0]
        message = f"Error creating {write.kind.lower()}s: {error.message}"
        if write.verb == "create":
            await self._cache.announce([Notice("Job", job, "FailedCreate", message, True)])
        self._refusals[uid] += 1
        # Volcano's pace: it gives up on a job after a little under three minutes.
        return time.time() + 0.005 * 2.0 ** min(self._refusals[uid] - 1, 14)

    def _forget_evictions(self, key: Key, seen: list[Eviction], plan: Plan) -> None:
        """Keep only those that came since, or that a policy's timeout may yet act on."""
        kept = [e for e in seen if e.pod["metadata"]["uid"] in plan.awaited]
        if remaining := kept + self._evictions.pop(key, [])[len(seen) :]:
            self._evictions[key] = remaining

    def _commands(self, kind: str, key: Key) -> list[Json]:
        found = [c for c in self._cache["Command"].values() if _target(c) == (kind, key)]
        return sorted(found, key=lambda command: int(command["metadata"]["resourceVersion"]))

    async def _decide(self, decide: Callable[[float], Plan]) -> tuple[Plan, Failures]:
        await self._cache.until_current()
        plan = decide(time.time())
        return plan, await self._cache.carry_out(plan)


def _job_key(child: Json) -> Key | None:
    owner = owning_job(child)
    return (key_of(child)[0], owner["name"]) if owner else None


def _target(command: Json) -> tuple[str, Key] | None:
    """None if it names neither of Volcano's kinds. No controller takes such a Command."""
    target = command.get("target") or {}
    kind = target.get("kind")
    if kind not in ("Job", "Queue") or target.get("apiVersion") != KINDS[kind][0]:
        return None
    return kind, (key_of(command)[0] if kind == "Job" else "", target.get("name", ""))
