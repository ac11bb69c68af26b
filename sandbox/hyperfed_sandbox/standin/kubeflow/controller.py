"""Reconciles a Kubeflow job as the training operator does: its pods, Services and status.

It uses a PodGroup only if the operator's gang scheduling is turned on.
"""

from collections import Counter
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kubeflow.job import Role, TrainingJob
from hyperfed_sandbox.standin.kubeflow.job_objects import new_host_file, new_pod, new_service
from hyperfed_sandbox.standin.kubeflow.pod_groups import GangScheduling, joined
from hyperfed_sandbox.standin.objects import (
    condition,
    controller_of,
    deleting,
    ended,
    key_of,
    parse_time,
    phase_of,
    status_of,
    timestamp,
)
from hyperfed_sandbox.standin.plan import Plan, Write

CHILD_KINDS = ("Pod", "Service", "ConfigMap")

_OPERATOR = "kubeflow.org/training-operator"
_RIVALS = {"Running": "Restarting", "Restarting": "Running"}
_COUNTED = {"Running": "active", "Succeeded": "succeeded", "Failed": "failed"}
_FIRST_RETRYABLE_CODE = 128


def reconcile_training(
    obj: Json | None,
    children: Mapping[str, list[Json]],
    now: float,
    gang: GangScheduling | None = None,
) -> Plan:
    """`children` are by kind, and some may be left from an earlier job of this name."""
    if obj is None or deleting(obj):
        return Plan()
    job = TrainingJob(obj)
    if job.policy.get("managedBy", _OPERATOR) != _OPERATOR:
        return Plan()
    return _Decision(job, children, now, gang).decide()


class _Decision:
    def __init__(
        self,
        job: TrainingJob,
        children: Mapping[str, list[Json]],
        now: float,
        gang: GangScheduling | None,
    ) -> None:
        self.job = job
        self.gang = gang
        self.now = now
        self.taken = {(kind, key_of(obj)[1]) for kind in children for obj in children[kind]}
        self.pods, self.services = (
            {key_of(o)[1]: o for o in children.get(kind, ()) if controller_of(o)["uid"] == job.uid}
            for kind in ("Pod", "Service")
        )
        self.status = dict(status_of(job.obj))
        self.plan = Plan()

    def decide(self) -> Plan:
        if not self._is("Created"):
            self._set("Created", "is created")
        if self._is("Succeeded") or self._is("Failed"):
            self._wind_down()
        elif self.job.policy.get("suspend"):
            self._suspend()
        else:
            self._run()
            return self.plan
        return self.plan.then(*(self.gang.removal() if self.gang else ()))

    def _run(self) -> None:
        job = self.job
        if self._is("Suspended"):
            self._set("Suspended", "is resumed", holds=False, reason="Resumed")
            self.status.pop("startTime", None)
        self.status.setdefault("startTime", timestamp(self.now))
        self.status["replicaStatuses"] = {role.name: self._count(role) for role in job.roles}
        failed = [(r, p) for r in job.roles for p in self._of(r) if phase_of(p) == "Failed"]
        retried = [key_of(pod)[1] for role, pod in failed if _retried(role, pod)]
        if why := self._over_limit(bool(failed)):
            self._end("Failed", f"has failed because {why}")
        elif self.gang and not self.gang.admitted:
            self.plan.then(*self.gang.sync(job))
            self._save()
        elif self._succeeded():
            self._end("Succeeded", "successfully completed")
        elif fatal := [role for role, pod in failed if self._fatal(role, pod)]:
            name = fatal[0].name
            self._end("Failed", f"has failed because {fatal.count(fatal[0])} {name} pod(s) failed")
        else:
            lead = job.leader or job.workers
            if retried:
                self._set("Restarting", "is restarting because a pod failed")
            elif lead and any(phase_of(pod) == "Running" for pod in self._of(lead)):
                self._set("Running", "is running")
            self._save()
            self.plan.then(*(self.gang.sync(job) if self.gang else ()))
            wanted = {name for role in job.roles for name in job.pod_names(role)}
            self._delete("Pod", {*retried, *self.pods.keys() - wanted})
            self._delete("Service", self.services.keys() - wanted)
            self._create()

    def _create(self) -> None:
        job = self.job
        places = [(role, index) for role in job.roles for index in range(role.replicas)]

        def lacking(kind: str) -> list[tuple[Role, int]]:
            return [place for place in places if (kind, job.pod_name(*place)) not in self.taken]

        writes = [Write("create", "Pod", self._new_pod(*place)) for place in lacking("Pod")]
        if job.flavour.port:
            writes += [Write("create", "Service", new_service(job, *p)) for p in lacking("Service")]
        elif all(kind != "ConfigMap" for kind, _ in self.taken):
            self.plan.then(Write("create", "ConfigMap", new_host_file(job)))
        self.plan.then(*writes)

    def _new_pod(self, role: Role, index: int) -> Json:
        pod = new_pod(self.job, role, index)
        return joined(pod, self.job, role) if self.gang else pod

    def _over_limit(self, any_failed: bool) -> str:
        limit = self.job.policy.get("backoffLimit")
        restarts = sum(
            container.get("restartCount", 0)
            for pod in self.pods.values()
            if phase_of(pod) == "Running"
            for container in status_of(pod).get("containerStatuses") or ()
        )
        if limit is not None and (restarts >= max(limit, 1) or (any_failed and not limit)):
            return "it has reached the specified backoff limit"
        if (seconds := self.job.policy.get("activeDeadlineSeconds")) is not None:
            deadline = parse_time(self.status["startTime"]) + seconds
            if deadline <= self.now:
                return "it was active longer than specified deadline"
            self.plan.wake_at = deadline
        return ""

    def _succeeded(self) -> bool:
        job = self.job
        role = job.leader or job.workers
        if role is None or not role.replicas:
            return False
        done = [phase_of(self.pods.get(name, {})) == "Succeeded" for name in job.pod_names(role)]
        if job.leader is None and job.kind == "TFJob":
            return all(done) if job.spec.get("successPolicy") == "AllWorkers" else done[0]
        return any(done) if job.spec.get("elasticPolicy") is not None else all(done)

    def _fatal(self, role: Role, pod: Json) -> bool:
        spared = role is self.job.workers and self.job.spec.get("enableDynamicWorker")
        return not spared and not _retried(role, pod)

    def _end(self, outcome: str, text: str) -> None:
        self._stop_running()
        self._set(outcome, text)
        self.status["completionTime"] = timestamp(self.now)
        if outcome == "Succeeded":
            for counts in self.status["replicaStatuses"].values():
                if active := counts.pop("active", 0):
                    counts["succeeded"] = counts.get("succeeded", 0) + active
        self._save()

    def _wind_down(self) -> None:
        job = self.job
        clean = job.policy.get("cleanPodPolicy") or job.spec.get("cleanPodPolicy")
        if clean in ("Running", "All"):
            kept = {name for name, pod in self.pods.items() if clean == "Running" and ended(pod)}
            # Services first, since a deleted pod soon reads as one that has ended.
            self._delete("Service", self.services.keys() - kept)
            self._delete("Pod", self.pods.keys() - kept)
        ttl = job.policy.get("ttlSecondsAfterFinished")
        if ttl is not None and "completionTime" in self.status:
            expiry = parse_time(self.status["completionTime"]) + ttl
            if expiry <= self.now:
                self.plan.then(Write("delete", job.kind, job.obj))
            else:
                self.plan.wake_at = expiry

    def _suspend(self) -> None:
        self._stop_running()
        self._set("Suspended", "is suspended")
        counts = self.status.get("replicaStatuses") or {}
        if counts:
            self.status["replicaStatuses"] = {
                role: {name: value for name, value in counts[role].items() if name != "active"}
                for role in counts
            }
        self._save()
        self._delete("Service", set(self.services))
        self._delete("Pod", set(self.pods))

    def _of(self, role: Role) -> list[Json]:
        """The role's pods, except those being deleted. They read Failed, but don't fail the job."""
        found = (self.pods.get(name) for name in self.job.pod_names(role))
        return [pod for pod in found if pod and not deleting(pod)]

    def _count(self, role: Role) -> Json:
        counts = Counter(_COUNTED[p] for p in map(phase_of, self._of(role)) if p in _COUNTED)
        selector = ",".join(f"{key}={value}" for key, value in self.job.labels(role).items())
        return {"selector": selector, **counts}

    def _delete(self, kind: str, names: set[str]) -> None:
        found = self.pods if kind == "Pod" else self.services
        doomed = (found[name] for name in sorted(names))
        self.plan.then(*(Write("delete", kind, obj) for obj in doomed if not deleting(obj)))

    def _is(self, kind: str) -> bool:
        return condition({"status": self.status}, kind).get("status") == "True"

    def _stop_running(self) -> None:
        if self._is("Running"):
            self._set("Running", "is running", holds=False)

    def _set(self, kind: str, text: str, *, holds: bool = True, reason: str = "") -> None:
        if self._is(kind) == holds:
            return
        job, now = self.job, timestamp(self.now)
        new = {
            "type": kind,
            "status": str(holds),
            "reason": f"{job.kind}{reason or kind}",
            "message": f"{job.kind} {job.namespace}/{job.name} {text}.",
            "lastUpdateTime": now,
            "lastTransitionTime": now,
        }
        conditions = self.status.get("conditions") or ()
        others = [c for c in conditions if c["type"] not in (kind, _RIVALS.get(kind))]
        self.status["conditions"] = [*others, new]

    def _save(self) -> None:
        if self.status != status_of(self.job.obj):
            self.plan.then(Write("status", self.job.kind, self.job.obj | {"status": self.status}))


def _retried(role: Role, failed_pod: Json) -> bool:
    if role.restart_policy != "ExitCode":
        return role.restart_policy != "Never"
    return any(
        (container["state"].get("terminated") or {}).get("exitCode", 0) >= _FIRST_RETRYABLE_CODE
        for container in status_of(failed_pod).get("containerStatuses") or ()
    )
