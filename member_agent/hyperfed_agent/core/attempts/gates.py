"""Lifts the hub's scheduling gate from as many pods as their queue has paid for."""

from collections import Counter

from hyperfed import marks
from hyperfed_agent.core.model import Job, Pod, cause
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import Roster
from hyperfed_agent.core.state.pod_index import Brood

_AT_ONCE = 20
"""Then the limits are read again, and other work gets its turn."""


def reconcile(roster: Roster, child: Child, brood: Brood) -> None:
    job = child.job
    child.lifted.intersection_update(pod.uid for pod in brood.gated.values())
    if not (brood.gated and job) or job.ending or job.deleted_at:
        child.gate_setback = None
    elif (due := _paid_for(child, job, brood)) and roster.agenda.reached(
        child.key, child.gate_retry.due
    ):
        roster.agenda.start(child.key, job.ref, _lift(roster, child, due[:_AT_ONCE]))


def _paid_for(child: Child, job: Job, brood: Brood) -> list[Pod]:
    # Without word from the hub, a job still gets the pods that it can't do without.
    least = ((task.name, task.min_available) for task in job.tasks)
    spare = Counter(dict((child.order and child.order.pod_limits) or least))
    for task, pods in brood.counts.items():
        spare[task] -= pods["pending"] - pods["gated"] + pods["running"] + pods["unknown"]
    spare.subtract(pod.task for pod in brood.gated.values() if pod.uid in child.lifted)
    due = []
    for pod in brood.gated.values():
        if pod.uid not in child.lifted and spare[pod.task] > 0:
            spare[pod.task] -= 1
            due.append(pod)
    return due


def _lift(roster: Roster, child: Child, pods: list[Pod]) -> Errand[None]:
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
            child.gate_setback = cause("GateStays", message)
            child.gate_retry.later(roster.agenda.now)
            return
        child.lifted.add(pod.uid)
    child.gate_setback, child.gate_retry.failures = None, 0
