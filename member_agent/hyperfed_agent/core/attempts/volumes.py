"""Creates a workload's PersistentVolumeClaims before an attempt, and deletes them on a tombstone.

They outlive attempts, so that a restarted job finds its data.
"""

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.volumes import job_of
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Order, Ref, Verdict, cause, delayed, rejected
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import CLAIM
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex


def provide(index: AttemptIndex, child: Child, order: Order, dry: bool) -> Action[Verdict | None]:
    """Create the order's volume claims. Returns what prevented that, if anything."""
    for text in order.volume_claims:
        try:
            manifest = orjson.loads(text)
            ref = CLAIM.at(child.record.ref.namespace, manifest["metadata"]["name"])
            marked = _is_workloads(index, child, ref, manifest)
        except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError):
            marked = False
        if not marked:
            return rejected("BadManifest", f"a claim of {child.record.ref} isn't marked as its own")
        if obstacle := (yield from _provide(index, child, ref, manifest, dry)):
            return obstacle
    return None


def _provide(
    index: AttemptIndex, child: Child, ref: Ref, manifest: Json, dry: bool
) -> Action[Verdict | None]:
    if index.workqueue.busy(child.key, ref):
        return delayed("Terminating", f"waiting for the earlier {ref} to go")
    # Read first: a ResourceQuota would refuse the create before the name is found to be in use.
    reply = yield Request("get", ref)
    if reply.missing and (denial := index.allowance.privilege_refusal(manifest)):
        return rejected("NotAllowed", f"{ref}: {denial}")
    if reply.missing:
        reply = yield Request("dry-run" if dry else "create", ref, manifest)
    elif reply.ok and not _is_workloads(index, child, ref, reply.body):
        return Verdict(pb.PRESENCE_NAME_TAKEN, "NameTaken", f"there is a {ref} of someone else")
    elif reply.ok and reply.body["metadata"].get("deletionTimestamp"):
        return delayed("Terminating", f"waiting for the earlier {ref} to go")
    if reply.ok:
        return None
    presence, reason, message = reply.verdict(ref)
    return Verdict(presence, *cause(reason, f"{ref}: {message}"))


def remove(index: AttemptIndex, child: Child) -> Action[Reply | None]:
    """Delete the volume claim of a tombstone. Returns the reply that prevented that, if any."""
    ref = child.record.ref
    reply = yield Request("get", ref)
    if reply.status == 403:
        return None  # If we may not even read it, we can't have created it.
    if reply.ok and _is_workloads(index, child, ref, reply.body) and not _in_use(index, child):
        reply = yield Request("delete", ref, uid=reply.body["metadata"]["uid"])
    return None if reply.ok or reply.missing else reply


def _in_use(index: AttemptIndex, tombstone: Child) -> bool:
    """Whether a job that mounts the tombstone's claim exists, or is assigned.

    The hub asks for a claim's deletion only once those are gone, so the tombstone is outdated.
    It is confirmed rather than left pending, or it would take the data at the job's next restart.
    """
    claim = tombstone.record.ref
    job = tombstone.key.workload_uid, claim.namespace, job_of(claim.name)
    return any(
        (key.workload_uid, child.record.ref.namespace, child.record.ref.name) == job
        for key, child in index.children.items()
        if child.lives or (child.order and child.intent != pb.INTENT_REMOVE)
    )


def _is_workloads(index: AttemptIndex, child: Child, ref: Ref, claim: Json) -> bool:
    owner = ownership.annotations(claim).get(marks.WORKLOAD_UID)
    # The tombstone of a copy that the hub has adopted ends with the UID that it may still bear.
    adopted = child.key.child.split("/")[2:] if child.record.ref.type == CLAIM else []
    return owner in (child.key.workload_uid, *adopted) and ownership.is_ours(
        claim, ref, index.cluster
    )
