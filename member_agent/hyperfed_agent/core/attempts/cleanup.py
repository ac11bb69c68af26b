"""Deletes what a finished attempt leaves behind: its owned objects, and pods that still run."""

from hyperfed_agent.core.attempts import owned_objects
from hyperfed_agent.core.model import Pod, cause
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

GRACE_SECONDS = 3
"""A job ends with its leader, and the other workers are then about to end by themselves."""


def reconcile(index: AttemptIndex, child: Child, job_pods: JobPods) -> None:
    workqueue, retry = index.workqueue, child.cleanup_retry
    remaining = _remaining_pods(child, job_pods)
    if not (remaining or owned_objects.can_be_removed(child)):
        child.cleanup_error = None
        return
    if remaining and not retry.due:
        retry.due = workqueue.now + GRACE_SECONDS
    if workqueue.reached(child.key, retry.due):
        workqueue.start(child.key, child.record.ref, _clean_up(index, child, remaining))


def _remaining_pods(child: Child, job_pods: JobPods) -> list[Pod]:
    """Only pods that the job controls itself. Another controller would keep replacing its pods."""
    if not (child.job and child.record.ended) or child.record.deleted or child.job.keeps_pods:
        return []
    living = (pod for pod in job_pods.pods.values() if pod.bound or pod.state == "pending")
    return [pod for pod in living if pod.parent_uid == child.record.uid]


def _clean_up(index: AttemptIndex, child: Child, remaining: list[Pod]) -> Action[None]:
    ref, failure = child.record.ref, None
    for pod in remaining:
        reply = yield Request("delete", POD.at(ref.namespace, pod.name), uid=pod.uid)
        if not (reply.ok or reply.status in (404, 409)):
            failure = reply
            break
    if owned_objects.can_be_removed(child):
        failure = (yield from owned_objects.remove(index, child)) or failure
    child.cleanup_error = None
    if failure:
        message = f"can't clear up after {ref}: {failure.message}"
        child.cleanup_error = cause("CleanupFailed", message)
    child.cleanup_retry.later(index.workqueue.now, WATCH_LAG_SECONDS, 60)
