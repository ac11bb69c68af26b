"""Indexes pods by their job, and updates each job's counts as its pods change."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress
from hyperfed.registry import builtin_kind
from hyperfed_agent.core.model import Cause, Job, Owner, Pod, Ref
from hyperfed_agent.core.state.usage import Usage


@dataclass(slots=True)
class JobPods:
    """The pods of one job."""

    pods: dict[str, Pod] = field(default_factory=dict)
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    """By task, then by TaskReport field."""
    unbound: int = 0
    restarts: int = 0
    """Of all their containers."""
    bound: dict[str, dict[str, None]] = field(default_factory=dict)
    """Names of pods, by node."""
    usage: Usage = field(default_factory=Usage)
    unscheduled: dict[str, Cause] = field(default_factory=dict)
    gated: dict[str, Pod] = field(default_factory=dict)
    """Pods that the hub's scheduling gate holds back."""
    unplaced: dict[str, Pod] = field(default_factory=dict)
    """Pods that wait only for the domain of their partition."""
    undelivered: dict[str, Pod] = field(default_factory=dict)
    """Pods that have yet to get their workdir."""
    unhealthy: dict[str, Pod] = field(default_factory=dict)
    """Pods with a fault or a recent restart."""
    runs: dict[str, dict[tuple[str, int], float]] = field(default_factory=dict)
    """When each recently restarted container started, by pod and on the agent's clock."""
    inherited: set[str] = field(default_factory=set)
    """Pods whose recent restart happened before the agent began to watch."""

    def change(self, old: Pod | None, new: Pod | None) -> None:
        self.usage.pod_changed(old, new)
        if old:
            self._count(old, -1)
            self.unscheduled.pop(old.name, None)
            self.gated.pop(old.name, None)
            self.unplaced.pop(old.name, None)
            self.undelivered.pop(old.name, None)
            self.unhealthy.pop(old.name, None)
            self.inherited.discard(old.name)
            runs = self.runs.pop(old.name, {})
            if not new:
                del self.pods[old.name]
            elif going := {p.run: runs[p.run] for p in new.recent_restarts if p.run in runs}:
                self.runs[new.name] = going
        if new:
            self._count(new, 1)
            self.pods[new.name] = new
            if new.unscheduled:
                self.unscheduled[new.name] = new.unscheduled
            if new.gate is not None:
                self.gated[new.name] = new
            if new.topology_gate:
                self.unplaced[new.name] = new
            if new.workdir:
                self.undelivered[new.name] = new
            if new.fault or new.recent_restarts:
                self.unhealthy[new.name] = new

    def _count(self, pod: Pod, sign: int) -> None:
        counts = self.counts.setdefault(pod.task, Counter())
        counts[pod.state] += sign
        self.restarts += sign * sum(container.restarts for container in pod.containers)
        if pod.bound:
            counts["bound"] += sign
            neighbours = self.bound.setdefault(pod.node, {})
            neighbours[pod.name] = None
            if sign < 0:
                del neighbours[pod.name]
                if not neighbours:
                    del self.bound[pod.node]
        elif pod.state == "pending":
            self.unbound += sign
            if pod.gate is not None:
                counts["gated"] += sign

    def progress_of(self, job: Job) -> Progress:
        """A batch Job's progress, with the pods that succeeded since its status was written."""
        kind = builtin_kind(job.ref.api_version, job.ref.kind)
        if not (kind and kind.adapter.keeps_progress):
            return NO_PROGRESS
        done = [pod.completed_index for pod in self.pods.values() if pod.state == "succeeded"]
        seen = Progress(job.carried.succeeded + len(done), ",".join(done))
        return Progress.union([job.carried, job.progress, seen])

    def describe(self) -> str:
        """Names a pod that still holds part of a node, if there is one."""
        pods, others = self.pods.values(), len(self.pods) - 1
        pod = next((pod for pod in pods if pod.charge), None) or next(iter(pods))
        return describe_pod(pod.name, pod.node) + (f" and {others} more" if others else "")


def describe_pod(name: str, node: str) -> str:
    return f"pod {name} on node {node}" if node else f"pod {name}"


class PodIndex:
    def __init__(self) -> None:
        self._by_job: dict[Ref, dict[str, JobPods]] = {}

    def of(self, ref: Ref, uid: str) -> JobPods:
        return self._by_job.get(ref, {}).get(uid) or JobPods()

    def any_under(self, ref: Ref) -> JobPods | None:
        """Pods of any job that has or had this name."""
        return next(iter(self._by_job.get(ref, {}).values()), None)

    def under(self, ref: Ref) -> Mapping[str, JobPods]:
        """The pods of every job that has or had this name, by the job's UID."""
        return self._by_job.get(ref, {})

    def on_node(self, node: str) -> list[str]:
        """The UIDs of the jobs that have a pod bound there."""
        jobs = self._by_job.values()
        return [
            uid for by_uid in jobs for uid, job_pods in by_uid.items() if node in job_pods.bound
        ]

    def pod_changed(self, owner: Owner, old: Pod | None, new: Pod | None) -> None:
        by_uid = self._by_job.setdefault(owner.ref, {})
        job_pods = by_uid.get(owner.uid) or by_uid.setdefault(owner.uid, JobPods())
        job_pods.change(old, new)
        if not job_pods.pods:
            del by_uid[owner.uid]
            if not by_uid:
                del self._by_job[owner.ref]
