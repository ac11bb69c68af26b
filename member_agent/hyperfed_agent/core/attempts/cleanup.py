"""Clears away what an attempt that is over still holds: its companions, and pods that run on."""

from hyperfed_agent.core.attempts import owned_objects
from hyperfed_agent.core.model import Pod, cause
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, Roster
from hyperfed_agent.core.state.pod_index import Brood

GRACE_SECONDS = 3
"""A job ends with its leader, and the other workers are then about to end by themselves."""


def reconcile(roster: Roster, child: Child, brood: Brood) -> None:
    agenda, retry = roster.agenda, child.sweep_retry
    stragglers = _stragglers(child, brood)
    if not (stragglers or owned_objects.are_spent(child)):
        child.sweep_setback = None
        return
    if stragglers and not retry.due:
        retry.due = agenda.now + GRACE_SECONDS
    if agenda.reached(child.key, retry.due):
        agenda.start(child.key, child.record.ref, _sweep(roster, child, stragglers))


def _stragglers(child: Child, brood: Brood) -> list[Pod]:
    """Only the job's own: another object would replace its pods for as long as we deleted them."""
    if not (child.job and child.record.ended) or child.record.deleted or child.job.keeps_pods:
        return []
    living = (pod for pod in brood.pods.values() if pod.bound or pod.state == "pending")
    return [pod for pod in living if pod.parent_uid == child.record.uid]


def _sweep(roster: Roster, child: Child, stragglers: list[Pod]) -> Errand[None]:
    ref, failure = child.record.ref, None
    for pod in stragglers:
        reply = yield Request("delete", POD.at(ref.namespace, pod.name), uid=pod.uid)
        if not (reply.ok or reply.status in (404, 409)):
            failure = reply
            break
    if owned_objects.are_spent(child):
        failure = (yield from owned_objects.remove(roster, child)) or failure
    child.sweep_setback = None
    if failure:
        message = f"can't clear up after {ref}: {failure.message}"
        child.sweep_setback = cause("CleanupFailed", message)
    child.sweep_retry.later(roster.agenda.now, WATCH_LAG_SECONDS, 60)
