"""Makes a job the controller of its PodGroup, which had to be created before the job had a UID.

An operator with gang scheduling turned on uses only a PodGroup that the job controls. Otherwise the
training operator misses that the group was admitted, and mpi-operator refuses it. Neither would
create a pod.
"""

from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref, cause
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import POD_GROUPS
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex


def reconcile(index: AttemptIndex, child: Child) -> None:
    """Set the owner once. This isn't journalled, so a new agent checks each unfinished job."""
    record = child.record
    groups = [ref for ref in record.companions if ref.type in POD_GROUPS]
    if child.owns_groups or not (groups and record.uid) or child.finished or record.deleted:
        child.owner_error = None
    elif index.workqueue.reached(child.key, child.owner_retry.due):
        # Its own lock, so that it never delays the deletion that a fence calls for.
        index.workqueue.start(child.key, groups[0], _hand_over(index, child, groups))


def _hand_over(index: AttemptIndex, child: Child, groups: list[Ref]) -> Action[None]:
    for ref in groups:
        reply = yield from _set_controller(index, child, ref)
        if not (reply.ok or reply.missing):
            message = f"can't make the job the owner of {ref}: {reply.message}"
            child.owner_error = cause("PodGroupUnowned", message)
            child.owner_retry.later(index.workqueue.now)
            return
    child.owns_groups, child.owner_error = True, None


def _set_controller(index: AttemptIndex, child: Child, ref: Ref) -> Action[Reply]:
    job, uid = child.record.ref, child.record.uid
    reply = yield Request("get", ref)
    if not reply.ok or ownership.attempt_of(reply.body, ref, index.cluster) != child.key:
        return reply
    if ownership.controller_of(reply.body):
        return reply
    metadata = reply.body["metadata"]
    owner = {"apiVersion": job.api_version, "kind": job.kind, "name": job.name, "uid": uid}
    owners = [*(metadata.get("ownerReferences") or ()), owner | {"controller": True}]
    operations = (
        {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
        {"op": "add", "path": "/metadata/ownerReferences", "value": owners},
    )
    return (yield Request("patch", ref, operations=operations))
