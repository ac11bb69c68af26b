"""Keeps a job in step with its Workload, as Kueue's job reconciler does.

It makes the Workload, starts the job once that is admitted, and stops the job when it is evicted
or when the two no longer match.
"""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed.pods import pod_requests
from hyperfed_sandbox.standin.kueue import jobsets
from hyperfed_sandbox.standin.kueue.jobsets import INJECTED, JOBSET, TRAINJOB
from hyperfed_sandbox.standin.kueue.workloads import (
    JOB_UID,
    QUEUE_NAME,
    admission_of,
    holds,
    saving,
    with_condition,
    with_status,
    without_quota,
)
from hyperfed_sandbox.standin.objects import (
    annotations,
    condition,
    deleting,
    header_of,
    key_of,
    status_of,
)
from hyperfed_sandbox.standin.plan import Plan, Write

BATCH_JOB = "BatchJob"
MIN_PARALLELISM = "kueue.x-k8s.io/job-min-parallelism"
_ROLES = {"PyTorchJob": "pytorchReplicaSpecs", "TFJob": "tfReplicaSpecs"}
KINDS = (BATCH_JOB, *_ROLES, JOBSET, TRAINJOB)

_PRIORITY_CLASS = "kueue.x-k8s.io/priority-class"
_MAX_EXEC_TIME = "kueue.x-k8s.io/max-exec-time-seconds"
_SUCCESS = {BATCH_JOB: "Complete", JOBSET: "Completed", TRAINJOB: "Complete"}


class Job:
    """A copy of a job of any of the `KINDS`, whose `obj` may be edited.

    A TrainJob needs its `runtime` for all that concerns its pods.
    """

    def __init__(self, kind: str, obj: Json, runtime: Json | None = None) -> None:
        self.kind, self.obj, self.batch = kind, copy.deepcopy(obj), kind == BATCH_JOB
        self.spec: Json = self.obj["spec"]
        self.labels: dict[str, str] = self.obj["metadata"].get("labels") or {}
        self.status, self._runtime = status_of(obj), runtime
        self._replicated = kind in (JOBSET, TRAINJOB)

    @property
    def suspended(self) -> bool:
        holder = self.spec.get("runPolicy") or {} if self.kind in _ROLES else self.spec
        return bool(holder.get("suspend"))

    def set_suspended(self, suspend: bool) -> None:
        holder = self.spec.setdefault("runPolicy", {}) if self.kind in _ROLES else self.spec
        holder["suspend"] = suspend

    def _jobs(self) -> list[Json]:
        return jobsets.replicated_jobs(self.obj, self._runtime)

    def pod_sets(self) -> list[Json]:
        """Their templates are those of `obj`, not copies, unless it is a TrainJob."""
        if self._replicated:
            return [
                {
                    "name": job["name"],
                    "count": jobsets.pods_of(job, job.get("replicas", 1)),
                    "template": job["template"]["spec"]["template"],
                }
                for job in self._jobs()
            ]
        if not self.batch:
            return [
                {
                    "name": name.lower(),
                    "count": role.get("replicas", 1),
                    "template": role["template"],
                }
                for name, role in sorted(self.spec[_ROLES[self.kind]].items())
            ]
        parallelism: int = self.spec["parallelism"]
        count: int = min(parallelism, int(self.spec.get("completions", parallelism)))
        least = annotations(self.obj).get(MIN_PARALLELISM, "")
        partial = {"minCount": int(least)} if least.isdigit() else {}
        return [{"name": "main", "count": count, "template": self.spec["template"], **partial}]

    @property
    def has_pods(self) -> bool:
        if self._replicated:
            return any(jobsets.counted(self.obj, "active").values())
        counts = (
            [self.status] if self.batch else (self.status.get("replicaStatuses") or {}).values()
        )
        return any(each.get("active") for each in counts)

    @property
    def pods_ready(self) -> bool:
        if self._replicated:
            up = (sum(jobsets.counted(self.obj, s).values()) for s in ("ready", "succeeded"))
            return bool(sum(up) == sum(job.get("replicas", 1) for job in self._jobs()))
        if not self.batch:
            return holds(self.obj, "Running")
        done = self.status.get("succeeded", 0) + self.status.get("ready", 0)
        return bool(done >= self.pod_sets()[0]["count"])

    @property
    def outcome(self) -> str:
        if holds(self.obj, "Failed"):
            return "Failed"
        return "Succeeded" if holds(self.obj, _SUCCESS.get(self.kind, "Succeeded")) else ""

    def reclaimable_pods(self) -> list[Json] | None:
        """The pods that no work is left for."""
        if self._replicated:
            ended = jobsets.counted(self.obj, "succeeded")
            return [
                {"name": job["name"], "count": jobsets.pods_of(job, ended[job["name"]])}
                for job in self._jobs()
                if ended.get(job["name"])
            ] or None
        if not (self.batch and (done := self.status.get("succeeded"))):
            return None
        count = self.pod_sets()[0]["count"]
        spare = count - max(self.spec.get("completions", count) - done, 0)
        return [{"name": "main", "count": spare}] if spare > 0 and count > 1 else None


@dataclass(frozen=True, slots=True)
class Context:
    """The cluster's objects that a job's Workload refers to, each by its name."""

    flavors: Mapping[str, Json]
    workload_priorities: Mapping[str, Json]
    pod_priorities: Mapping[str, Json]


def reconcile_job(job: Job, workload: Json | None, context: Context, now: float) -> Plan:
    plan = Plan()
    if deleting(job.obj) or QUEUE_NAME not in job.labels:
        return plan
    if workload is None:
        if job.outcome:
            return plan
        return plan.then(*(_stop(job, None) or ([] if job.has_pods else _create(job, context))))
    if holds(workload, "Finished"):
        return plan
    if job.outcome:
        ended = with_condition(workload, "Finished", True, job.outcome, "the job has ended", now)
        return plan.then(*saving("Workload", workload, ended))
    if not _matches(job, workload):
        return plan.then(*(_stop(job, workload) or [Write("delete", "Workload", workload)]))
    if holds(workload, "Evicted"):
        return plan.then(*(_stop(job, workload) or _release(job, workload, now)))
    if not holds(workload, "Admitted"):
        return plan.then(*_stop(job, workload))
    if job.suspended:
        return plan.then(_start(job, workload, context, now))
    seen = with_status(workload, reclaimablePods=job.reclaimable_pods())
    if job.pods_ready:
        seen = with_condition(seen, "PodsReady", True, "Started", "all pods have been ready", now)
    return plan.then(*saving("Workload", workload, seen))


def _create(job: Job, context: Context) -> list[Write]:
    pod_sets, metadata = job.pod_sets(), job.obj["metadata"]
    spec: Json = {"queueName": job.labels[QUEUE_NAME], "active": True, "podSets": pod_sets}
    pod_classes = (each["template"]["spec"].get("priorityClassName") for each in pod_sets)
    name, classes = job.labels.get(_PRIORITY_CLASS), context.workload_priorities
    if not name:
        name, classes = next(filter(None, pod_classes), ""), context.pod_priorities
    if name and name not in classes:
        return []  # Kueue fails here too, and the job stays suspended with no Workload.
    spec["priority"] = classes[name]["value"] if name else 0
    if (seconds := job.labels.get(_MAX_EXEC_TIME, "")).isdigit():
        spec["maximumExecutionTimeSeconds"] = int(seconds)
    header, uid = header_of(job.kind), metadata["uid"]
    suffix = hashlib.blake2b(uid.encode(), digest_size=3).hexdigest()[:5]
    owner = header | {"name": metadata["name"], "uid": uid}
    own = {
        "name": f"{header['kind'].lower()}-{metadata['name']}-{suffix}",
        "namespace": metadata["namespace"],
        "labels": {JOB_UID: uid},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    return [Write("create", "Workload", {"metadata": own, "spec": spec})]


def _matches(job: Job, workload: Json) -> bool:
    mine, own = job.pod_sets(), workload["spec"]["podSets"]
    granted = admission_of(workload).get("podSetAssignments") or own
    if len(mine) != len(own) or job.labels[QUEUE_NAME] != workload["spec"]["queueName"]:
        return False
    return all(
        a["count"] in (b["count"], given["count"])
        and a.get("minCount") == b.get("minCount")
        and pod_requests(a["template"]["spec"]) == pod_requests(b["template"]["spec"])
        for a, b, given in zip(mine, own, granted, strict=True)
    )


def _start(job: Job, workload: Json, context: Context, now: float) -> Write:
    pod_sets, assignments = job.pod_sets(), admission_of(workload)["podSetAssignments"]
    for pod_set, assignment in zip(pod_sets, assignments, strict=True):
        template = pod_set["template"]
        pod = template["spec"]
        for name in sorted(set((assignment.get("flavors") or {}).values())):
            flavor = context.flavors[name].get("spec") or {}
            labels, own = flavor.get("nodeLabels") or {}, pod.get("nodeSelector") or {}
            if any(own.get(key, value) != value for key, value in labels.items()):
                why = f"the nodeSelector conflicts with the flavor {name}"
                failed = with_condition(workload, "Finished", True, "FailedToStart", why, now)
                return Write("status", "Workload", failed)
            tolerations = pod.get("tolerations") or []
            tolerations += [t for t in flavor.get("tolerations") or () if t not in tolerations]
            pod |= {k: v for k, v in zip(INJECTED, (own | labels, tolerations), strict=True) if v}
        if "minCount" in pod_set:
            job.spec["parallelism"] = assignment["count"]
    if job.kind == TRAINJOB:
        jobsets.set_patch(job.obj, pod_sets)
    job.set_suspended(False)
    return Write("update", job.kind, job.obj)


def _stop(job: Job, workload: Json | None) -> list[Write]:
    """The next step in suspending the job and restoring its templates. None is left at the end."""
    if not job.suspended:
        job.set_suspended(True)
        return [Write("update", job.kind, job.obj)]
    if job.batch and "startTime" in job.status:
        # Only a Job that hasn't started may have its node selector changed.
        return [Write("status", job.kind, with_status(job.obj, startTime=None))]
    before = copy.deepcopy(job.spec)
    originals = workload["spec"]["podSets"] if workload else ()
    for pod_set, original in zip(job.pod_sets(), originals, strict=False):
        pod, kept = pod_set["template"]["spec"], original["template"]["spec"]
        for field in INJECTED:
            pod.pop(field, None)
            pod |= {field: kept[field]} if field in kept else {}
        if "minCount" in original:
            job.spec["parallelism"] = original["count"]
    if job.kind == TRAINJOB and "runtimePatches" in job.spec:
        jobsets.set_patch(job.obj, [])
    return [] if job.spec == before else [Write("update", job.kind, job.obj)]


def _release(job: Job, workload: Json, now: float) -> list[Write]:
    if job.has_pods or not admission_of(workload):
        return []
    reason, message = (condition(workload, "Evicted")[field] for field in ("reason", "message"))
    queued = with_condition(workload, "Requeued", reason == "Preempted", reason, message, now)
    queued = with_condition(queued, "PodsReady", False, "WaitForStart", "it was evicted", now)
    return saving("Workload", workload, without_quota(queued, "Pending", message, now))


def defaults(job: Job, has_default_queue: bool) -> Json:
    """Return a new job as Kueue's mutating webhook leaves it."""
    if has_default_queue and QUEUE_NAME not in job.labels:
        job.labels = job.obj["metadata"]["labels"] = job.labels | {QUEUE_NAME: "default"}
    if QUEUE_NAME in job.labels:
        job.set_suspended(True)
        if job.kind == TRAINJOB:
            jobsets.set_patch(job.obj, [])
    return job.obj


def sample(kind: str) -> Json:
    """Return a small job for a queue, whose dry run shows whether the webhook is at work."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}
    spec: Json = {"template": {"spec": pod}}
    metadata = {"name": "probe", "labels": {QUEUE_NAME: "default"}}
    if kind in _ROLES:
        spec = {_ROLES[kind]: {"Worker": spec}}
    elif kind == JOBSET:
        spec = {"replicatedJobs": [{"name": "main", "template": {"spec": spec}}]}
    elif kind == TRAINJOB:
        spec = {"runtimeRef": {"name": "torch-distributed"}}
    return header_of(kind) | {"metadata": metadata, "spec": spec}


def update_faults(old: Job, new: Job) -> list[str]:
    """Return what Kueue's validating webhook has against an edit."""
    fixed = [] if new.suspended else [QUEUE_NAME, _MAX_EXEC_TIME]
    faults = [
        f"metadata.labels[{key}]: field is immutable"
        for key in fixed
        if old.labels.get(key) != new.labels.get(key)
    ]
    resized = old.spec.get("parallelism") != new.spec.get("parallelism")
    if resized and MIN_PARALLELISM in annotations(old.obj) and not old.suspended:
        faults.append(f"spec.parallelism of {key_of(old.obj)[1]} is fixed by partial admission")
    return faults
