"""Removes the hub's scheduling gate from as many pods as the hub has charged quota for."""

from collections import Counter

from hyperfed import marks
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
    if not (job_pods.gated and job) or job.ending or job.deleted_at:
        child.gate_error = None
    elif (due := _within_limits(child, job, job_pods)) and index.workqueue.reached(
        child.key, child.gate_retry.due
    ):
        index.workqueue.start(child.key, job.ref, _lift(index, child, due[:_AT_ONCE]))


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
    namespace = child.record.ref.namespace
    for pod in pods:
        path = f"/spec/schedulingGates/{pod.gate}"
        operations = (
            {"op": "test", "path": "/metadata/uid", "value": pod.uid},
            {"op": "test", "path": f"{path}/name", "value": marks.QUOTA_GATE},
            {"op": "remove", "path": path},
        )
        reply = yield Request("patch", POD.at(namespace, pod.name), operations=operations)
        if not (reply.ok or reply.missing):
            message = f"can't lift the gate of pod {pod.name}: {reply.message}"
            child.gate_error = cause("GateStays", message)
            child.gate_retry.later(index.workqueue.now)
            return
        child.lifted.add(pod.uid)
    child.gate_error, child.gate_retry.failures = None, 0
