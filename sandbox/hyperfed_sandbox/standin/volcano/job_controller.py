"""Simulates Volcano's job controller: creates a VCJob's pods and PodGroup, and sets its phase.

An action is written to the status first, and the deletions then follow from the status. So one that
is cut off halfway is finished by the next decision.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import (
    annotations,
    deleting,
    ended,
    is_ready,
    owning_job,
    parse_time,
    phase_of,
)
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.volcano import job_volumes, plugins
from hyperfed_sandbox.standin.volcano.job_objects import group_spec, new_group, new_pod
from hyperfed_sandbox.standin.volcano.job_status import (
    FINAL,
    count_killed,
    count_pods,
    new_status,
    next_phase,
)
from hyperfed_sandbox.standin.volcano.policies import Eviction, Trigger, triggers
from hyperfed_sandbox.standin.volcano.vcjob import DISMISSED, Job, Task

MAX_REFUSALS = 15

_ENDING = {"AbortJob": "Aborting", "TerminateJob": "Terminating", "CompleteJob": "Completing"}
_ENDED = {"Aborting": "Aborted", "Terminating": "Terminated", "Completing": "Completed"}


@dataclass(frozen=True, slots=True)
class JobContext:
    """The objects and events of any job of this name. Some may be left from an earlier job."""

    children: dict[str, list[Json]] = field(default_factory=dict)
    """By kind."""
    commands: list[Json] = field(default_factory=list)
    evictions: list[Eviction] = field(default_factory=list)
    queue_exists: bool = True
    refusals: int = 0
    """How often in a row the API server has refused this job's writes."""
    volume_claims: Container[str] = ()
    """The names of the PersistentVolumeClaims in the job's namespace."""


def reconcile_job(obj: Json | None, context: JobContext, now: float) -> Plan:
    if obj is None or deleting(obj):
        return Plan().then(*(Write("delete", "Command", c) for c in context.commands))
    return _Decision(Job(obj), context, now).decide()


class _Decision:
    def __init__(self, job: Job, context: JobContext, now: float) -> None:
        self.job = job
        self.context = context
        self.now = now
        self.pods = self._own("Pod")
        self.group = next(iter(self._own("PodGroup")), None)

    def decide(self) -> Plan:
        job = self.job
        if not job.phase:
            return self._set("Pending", {}) if self.context.queue_exists else Plan()
        if self.context.commands:
            return self._obey(self.context.commands[0])
        if job.phase not in ("Pending", "Running", "Restarting"):
            return self._wind_down()
        if job.phase == "Restarting" and job.retries >= job.max_retry:
            return self._set("Failed", count_killed(self.pods))
        if self.context.refusals > MAX_REFUSALS:
            return self._act(Trigger("TerminateJob"))
        evictions = [e for e in self.context.evictions if owning_job(e.pod)["uid"] == job.uid]
        found = triggers(job, self.pods, self.group, evictions)
        delayed = [trigger for trigger in found if trigger.due > self.now]
        plans = (self._act(trigger) for trigger in found if trigger.due <= self.now)
        plan = next((plan for plan in plans if plan.steps), None) or self._run()
        plan.awaited = {trigger.pod["metadata"]["uid"] for trigger in delayed if trigger.pod}
        if delayed:
            plan.wake_at = delayed[0].due
        return plan

    def _obey(self, command: Json) -> Plan:
        action = command.get("action", "")
        plan = self._act(Trigger(action)).then(Write("delete", "Command", command))
        plan.notices.insert(0, Notice("Job", self.job.obj, "CommandIssued", f"Received {action}"))
        return plan

    def _act(self, trigger: Trigger) -> Plan:
        job, action = self.job, trigger.action
        active = job.phase in ("Pending", "Running")
        killed = count_killed(self.pods) | {"version": job.version + 1}
        retry = {"retryCount": job.retries + 1}
        victims = trigger.victims(self.pods)
        if active and action in _ENDING:
            plan = self._set(_ENDING[action], killed)
        elif (active and action == "RestartJob") or (
            job.phase in ("Aborting", "Aborted") and action == "ResumeJob"
        ):
            plan = self._set("Restarting", killed | retry)
            if self.group:
                plan.then(Write("delete", "PodGroup", self.group))
        elif active and trigger.pod and action.startswith("Restart"):
            plan = self._set("Restarting", count_pods(self.pods) | retry)
            if job.retries + 1 < job.max_retry:
                _dismiss(plan, victims, job)
        elif job.phase == "Restarting" and action.startswith("Restart"):
            # The restart is already counted, and its deletions were cut off.
            return _dismiss(Plan(), victims, job)
        else:
            return Plan()
        plan.notices.append(Notice("Job", job.obj, "ExecuteAction", f"Executing {action}"))
        return plan

    def _wind_down(self) -> Plan:
        job = self.job
        counts = count_killed(self.pods)
        phase = job.phase if counts["terminating"] else _ENDED.get(job.phase, job.phase)
        fields: Json = counts | {"controlledResources": {}}
        if new_status(job, phase, fields, self.now) is not job.status:
            fields["version"] = job.version + 1
        doomed = [("Pod", pod) for pod in self.pods if not ended(pod)]
        doomed += [(k, obj) for k in ("PodGroup", *plugins.OBJECT_KINDS) for obj in self._own(k)]
        plan = self._set(phase, fields)
        plan.then(*(Write("delete", kind, obj) for kind, obj in doomed if not deleting(obj)))
        ttl = job.spec.get("ttlSecondsAfterFinished")
        if job.phase in FINAL and ttl is not None:
            expiry = parse_time(job.status["state"]["lastTransitionTime"]) + ttl
            if expiry <= self.now:
                return plan.then(Write("delete", "Job", job.obj))
            plan.wake_at = expiry
        return plan

    def _run(self) -> Plan:
        job = self.job
        if lacking := job_volumes.provide(job, self.context.volume_claims):
            return lacking
        if unwanted := self._unwanted():
            return _dismiss(Plan(), unwanted, job)
        counts = count_pods(self.pods)
        phase = next_phase(job, counts)
        plan = self._set(phase, counts | {"controlledResources": plugins.controlled_resources(job)})
        if phase in FINAL:
            return plan
        plan.then(*self._supports())
        if self.group and phase_of(self.group) not in ("", "Pending"):
            taken = {pod["metadata"]["name"] for pod in self.context.children.get("Pod", ())}
            plan.then(
                *(
                    Write("create", "Pod", new_pod(job, task, index))
                    for task in job.tasks
                    if self._may_start(task)
                    for index in range(task.replicas)
                    if job.pod_name(task, index) not in taken
                )
            )
        return plan

    def _unwanted(self) -> list[Json]:
        """Pods beyond their task's size, and those that a restart has yet to delete."""
        job = self.job
        names = {job.pod_name(task, index) for task in job.tasks for index in range(task.replicas)}
        # Ended pods go in a restart, but stay when an aborted job is resumed.
        before = [c["status"] for c in job.status.get("conditions", ())][-2:]
        fresh_start = before in (["Running", "Restarting"], ["Pending", "Restarting"])
        return [
            pod
            for pod in self.pods
            if not deleting(pod)
            and (
                pod["metadata"]["name"] not in names
                or DISMISSED in annotations(pod)
                or (not job.is_current(pod) and (fresh_start or not ended(pod)))
            )
        ]

    def _supports(self) -> list[Write]:
        """Writes that bring the PodGroup and the plugins' objects in line with the spec."""
        writes = []
        spec = group_spec(self.job)
        if self.group is None:
            writes.append(Write("create", "PodGroup", new_group(self.job)))
        elif any(self.group["spec"].get(name) != value for name, value in spec.items()):
            writes.append(Write("update", "PodGroup", self.group | {"spec": spec}))
        for kind, wanted in plugins.plugin_objects(self.job).items():
            found = self.context.children.get(kind)
            if not found:
                writes.append(Write("create", kind, wanted))
            elif kind == "ConfigMap" and self._own(kind) and found[0].get("data") != wanted["data"]:
                writes.append(Write("update", kind, found[0] | {"data": wanted["data"]}))
        return writes

    def _may_start(self, task: Task) -> bool:
        depends = task.spec.get("dependsOn") or {}
        met = [
            sum(is_ready(pod) or phase_of(pod) == "Succeeded" for pod in other.among(self._live()))
            >= other.min_available
            for other in self.job.tasks
            if other.name in (depends.get("name") or ())
        ]
        return any(met) if met and depends.get("iteration") == "any" else all(met)

    def _live(self) -> list[Json]:
        return [pod for pod in self.pods if not deleting(pod)]

    def _own(self, kind: str) -> list[Json]:
        found = self.context.children.get(kind, ())
        return [obj for obj in found if owning_job(obj)["uid"] == self.job.uid]

    def _set(self, phase: str, fields: Json) -> Plan:
        status = new_status(self.job, phase, fields, self.now)
        if status is self.job.status:
            return Plan()
        return Plan().then(Write("status", "Job", self.job.obj | {"status": status}))


def _dismiss(plan: Plan, pods: list[Json], job: Job) -> Plan:
    """Delete `pods`, marked so that they don't look evicted, unless their version says that."""
    pods = [pod for pod in pods if not deleting(pod)]
    unmarked = [pod for pod in pods if job.is_current(pod)]
    mark = {"metadata": {"annotations": {DISMISSED: "true"}}}
    plan.then(*(Write("patch", "Pod", pod, mark) for pod in unmarked))
    return plan.then(*(Write("delete", "Pod", pod) for pod in pods))
