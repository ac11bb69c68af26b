"""Force-deletes a removed attempt's pods on dead nodes, where no kubelet will confirm their end.

The next attempt's pods need the same names, so it could not run anywhere in this cluster.
"""

from collections.abc import Container

from hyperfed_agent.core.model import Pod
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

PATIENCE_SECONDS = 3
"""The wait before forcing. It is a little less than the hub waits before giving up the cluster."""


def reconcile(
    index: AttemptIndex, child: Child, job_pods: JobPods, dead_nodes: Container[str]
) -> None:
    workqueue, retry = index.workqueue, child.force_retry
    if not job_pods.pods:
        return
    retry.due = retry.due or workqueue.now + PATIENCE_SECONDS
    if not workqueue.reached(child.key, retry.due):
        return
    leaving = (pod for pod in job_pods.pods.values() if pod.state == "terminating")
    if stuck := [pod for pod in leaving if pod.node in dead_nodes]:
        workqueue.start(child.key, child.record.ref, _force(index, child, stuck))
    else:
        # A node may yet die under a pod that is stopping.
        retry.due = workqueue.now + PATIENCE_SECONDS
        workqueue.reached(child.key, retry.due)


def _force(index: AttemptIndex, child: Child, pods: list[Pod]) -> Action[None]:
    for pod in pods:
        ref = POD.at(child.record.ref.namespace, pod.name)
        reply = yield Request("delete", ref, uid=pod.instance, grace_seconds=0)
        if not (reply.ok or reply.status in (404, 409)):
            break
    # One that stays has a finalizer, or may not be deleted. The report names it.
    child.force_retry.later(index.workqueue.now, PATIENCE_SECONDS, 300)
