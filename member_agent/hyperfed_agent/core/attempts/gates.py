"""Lifts the hub's scheduling gates from pods.

The quota's gate goes from as many pods as the hub has charged quota for. After that, the topology
gate goes as each pod is given the domain of its partition.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core.attempts.partitions import to_release
from hyperfed_agent.core.model import Job, Pod, cause
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

_AT_ONCE = 20
"""After this many pods, the limits are read again and other work gets its turn."""


def reconcile(index: AttemptIndex, child: Child, job_pods: JobPods) -> None:
    job = child.job
    child.lifted.intersection_update(pod.uid for pod in job_pods.gated.values())
    if child.released:
        shown = {pod.instance for pod in job_pods.unplaced.values()}
        child.released = {uid: n for uid, n in child.released.items() if uid in shown}
    if not ((job_pods.gated or job_pods.unplaced) and job) or job.ending or job.deleted_at:
        child.gate_error = None
        return
    if due := _within_limits(child, job, job_pods):
        action = _lift(index, child, due[:_AT_ONCE])
    # The pods that an edit adds may show before the job's new table of partitions does.
    elif child.order and job.revision < child.order.revision:
        return
    elif placed := list(islice(to_release(job, job_pods, child.released), _AT_ONCE)):
        action = _release(index, child, placed)
    else:
        return
    if index.workqueue.reached(child.key, child.gate_retry.due):
        index.workqueue.start(child.key, job.ref, action)


def _within_limits(child: Child, job: Job, job_pods: JobPods) -> list[Pod]:
    # Without limits from the hub, a job still gets its minimum of pods.
    least = ((task.name, task.min_available) for task in job.tasks)
    spare = Counter(dict((child.order and child.order.pod_limits) or least))
    for task, pods in job_pods.counts.items():
        spare[task] -= pods["pending"] - pods["gated"] + pods["running"] + pods["unknown"]
    spare.subtract(pod.task for pod in job_pods.gated.values() if pod.uid in child.lifted)
    due = []
    for pod in job_pods.gated.values():
        if pod.uid not in child.lifted and spare[pod.task] > 0:
            spare[pod.task] -= 1
            due.append(pod)
    return due


def _lift(index: AttemptIndex, child: Child, pods: list[Pod]) -> Action[None]:
    for pod in pods:
        path = f"/spec/schedulingGates/{pod.gate}"
        operations = (
            {"op": "test", "path": "/metadata/uid", "value": pod.uid},
            {"op": "test", "path": f"{path}/name", "value": marks.QUOTA_GATE},
            {"op": "remove", "path": path},
        )
        if not (yield from _patch(index, child, pod, operations)):
            return
        child.lifted.add(pod.uid)


def _release(
    index: AttemptIndex, child: Child, pods: Iterable[tuple[Pod, int, tuple[Json, ...]]]
) -> Action[None]:
    for pod, partition, operations in pods:
        if not (yield from _patch(index, child, pod, operations)):
            return
        child.released[pod.instance] = partition


def _patch(
    index: AttemptIndex, child: Child, pod: Pod, operations: tuple[Json, ...]
) -> Action[bool]:
    ref = POD.at(child.record.ref.namespace, pod.name)
    reply = yield Request("patch", ref, operations=operations)
    if reply.ok or reply.missing:
        child.gate_error, child.gate_retry.failures = None, 0
        return True
    child.gate_error = cause("GateStays", f"can't lift the gate of pod {pod.name}: {reply.message}")
    child.gate_retry.later(index.workqueue.now)
    return False
