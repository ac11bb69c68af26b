"""Force-deletes the pods of a removed attempt that no kubelet will ever confirm as gone.

They hold the names that the next attempt's pods need, and so would close the whole cluster to it.
"""

from collections.abc import Container

from hyperfed_agent.core.model import Pod
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import Roster
from hyperfed_agent.core.state.pod_index import Brood

PATIENCE_SECONDS = 3
"""A little less than the hub waits before it gives the cluster up."""


def reconcile(roster: Roster, child: Child, brood: Brood, dead_nodes: Container[str]) -> None:
    agenda, retry = roster.agenda, child.force_retry
    if not brood.pods:
        return
    retry.due = retry.due or agenda.now + PATIENCE_SECONDS
    if not agenda.reached(child.key, retry.due):
        return
    leaving = (pod for pod in brood.pods.values() if pod.state == "terminating")
    if stuck := [pod for pod in leaving if pod.node in dead_nodes]:
        agenda.start(child.key, child.record.ref, _force(roster, child, stuck))
    else:
        # A node may yet die under a pod that is stopping.
        retry.due = agenda.now + PATIENCE_SECONDS
        agenda.reached(child.key, retry.due)


def _force(roster: Roster, child: Child, pods: list[Pod]) -> Errand[None]:
    for pod in pods:
        ref = POD.at(child.record.ref.namespace, pod.name)
        reply = yield Request("delete", ref, uid=pod.instance, grace_seconds=0)
        if not (reply.ok or reply.status in (404, 409)):
            break
    # One that stays has a finalizer, or may not be deleted. The report names it.
    child.force_retry.later(roster.agenda.now, PATIENCE_SECONDS, 300)
