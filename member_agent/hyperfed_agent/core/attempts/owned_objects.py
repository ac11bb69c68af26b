"""Creates and deletes the objects that belong to one attempt, such as its PodGroup.

They are created before the job and deleted after it. The wire and the journal list them in the
field `companions`.
"""

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Order, Ref, Verdict, cause, delayed
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import POD_GROUPS
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex


def parse(cluster: str, child: Child, order: Order) -> dict[Ref, Json] | None:
    """The order's owned objects, with the attempt's marks added. None if one isn't a PodGroup."""
    namespace, key = child.record.ref.namespace, child.key
    found = {}
    for text in order.owned_objects:
        try:
            obj = orjson.loads(text)
            metadata = obj["metadata"]
            ref = Ref(obj["apiVersion"], obj["kind"], namespace, metadata["name"])
            metadata["labels"] = (metadata.get("labels") or {}) | {marks.MANAGED: "true"}
            metadata["annotations"] = ownership.annotations(obj) | {
                marks.CLUSTER: cluster,
                marks.OBJECT: f"{namespace}/{ref.name}",
                marks.WORKLOAD_UID: key.workload_uid,
                marks.CHILD: key.child,
                marks.ATTEMPT: str(key.attempt),
            }
            if ref.type not in POD_GROUPS or not (ref.name and isinstance(ref.name, str)):
                return None
        except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError):
            return None
        found[ref] = obj
    return found


def provide(
    index: AttemptIndex, child: Child, owned: dict[Ref, Json], dry: bool
) -> Action[Verdict | None]:
    """Create the objects. Returns what prevented that, if anything."""
    if owned and not dry:
        # Journalled first, or a crash would leave them behind.
        known = dict.fromkeys((*child.record.companions, *owned))
        index.save(child, child.record._replace(companions=tuple(known)))
    for ref, manifest in owned.items():
        if obstacle := (yield from _provide(index, child, ref, manifest, dry)):
            return obstacle
    return None


def _provide(
    index: AttemptIndex, child: Child, ref: Ref, manifest: Json, dry: bool
) -> Action[Verdict | None]:
    create = Request("dry-run" if dry else "create", ref, manifest)
    reply = yield create
    if reply.status != 409:
        return _obstacle(ref, reply)
    reply = yield Request("get", ref)
    if reply.missing:
        return delayed("Conflict", f"{ref} was deleted while it was being read")
    if not reply.ok:
        return _obstacle(ref, reply)
    metadata = reply.body["metadata"]
    key = ownership.attempt_of(reply.body, ref, index.cluster)
    owner, job = ownership.controller_of(reply.body), child.record.ref
    if key is None and (owner.get("kind"), owner.get("name")) == (job.kind, job.name):
        # An operator made it for an earlier job of this name, and it goes with that job.
        return delayed("Terminating", f"waiting for the earlier {ref} to go")
    if key is None:
        message = f"there is a {ref} that hyperfed didn't create"
        return Verdict(pb.PRESENCE_NAME_TAKEN, "NameTaken", message)
    if metadata.get("deletionTimestamp"):
        return delayed("Terminating", f"waiting for the earlier {ref} to go")
    if key == child.key:
        return None
    if (holder := index.children.get(key)) and (holder.lives or holder.needs_create):
        message = f"{ref} belongs to {holder.record.ref}"
        return Verdict(pb.PRESENCE_NAME_TAKEN, "NameTaken", message)
    if dry:
        return None
    reply = yield Request("delete", ref, uid=metadata["uid"])
    if reply.ok or reply.missing:
        reply = yield create
    return _obstacle(ref, reply)


def _obstacle(ref: Ref, reply: Reply) -> Verdict | None:
    if reply.ok:
        return None
    presence, reason, message = reply.verdict(ref)
    return Verdict(presence, *cause(reason, f"{ref}: {message}"))


def can_be_removed(child: Child) -> bool:
    record = child.record
    if not record.companions:
        return False
    return record.ended if child.lives else not child.needs_create and not child.in_doubt


def remove(index: AttemptIndex, child: Child) -> Action[Reply | None]:
    """Delete the objects. Returns the reply that prevented that, if any."""
    for ref in child.record.companions:
        reply = yield Request("get", ref)
        if reply.ok and ownership.attempt_of(reply.body, ref, index.cluster) == child.key:
            reply = yield Request("delete", ref, uid=reply.body["metadata"]["uid"])
        # If we may not even read it, we can't have created it.
        unmade = reply.status == 403 and not child.record.created
        if not (reply.ok or reply.status == 404 or unmade):
            return reply
    index.save(child, child.record._replace(companions=()))
    return None
