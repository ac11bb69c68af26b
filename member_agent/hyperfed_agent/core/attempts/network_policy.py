"""Maintains the NetworkPolicy that lets a job's pods in other children and clusters reach these.

The policy only allows traffic, so it can be created after the job. The job owns it, so it is
deleted with the job.
"""

import orjson

from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref, cause
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import NETWORK_POLICY
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex


def reconcile(index: AttemptIndex, child: Child) -> None:
    """Write or delete the policy. An order without one, as from a restored hub, leaves it alone."""
    wanted = child.order.network_policy if child.order else b""
    if child.record.ended:
        action = _remove(index, child) if child.policy else None
    else:
        due = wanted and wanted != child.policy and child.record.uid and not child.record.deleted
        action = _write(index, child, wanted) if due else None
    if action is None:
        child.policy_error = None
    elif index.workqueue.reached(child.key, child.policy_retry.due):
        # Its own lock, so that it never delays the deletion that a fence calls for.
        lock = NETWORK_POLICY.at(child.record.ref.namespace, child.record.ref.name)
        index.workqueue.start(child.key, lock, action)


def _read(index: AttemptIndex, child: Child, text: bytes) -> tuple[Ref, Json] | None:
    try:
        manifest = orjson.loads(text)
        ref = ownership.ref_of(NETWORK_POLICY, manifest)
        marked = ownership.attempt_of(manifest, ref, index.cluster) == child.key
    except (orjson.JSONDecodeError, AttributeError, TypeError):
        return None
    return (ref, manifest) if marked and ref.namespace == child.record.ref.namespace else None


def _write(index: AttemptIndex, child: Child, wanted: bytes) -> Action[None]:
    if denial := index.denial(child.record.ref):
        reply = Reply(403, message=denial)
    elif found := _read(index, child, wanted):
        reply = yield from _put(index, child, *found)
    else:
        reply = Reply(400, message="the hub's manifest isn't marked as this attempt's")
    if reply.ok:
        child.policy, child.policy_retry.failures = wanted, 0
    else:
        message = f"its siblings are shut out, since their NetworkPolicy failed: {reply.message}"
        child.policy_error = cause("NetworkPolicyFailed", message)
        child.policy_retry.later(index.workqueue.now)


def _put(index: AttemptIndex, child: Child, ref: Ref, manifest: Json) -> Action[Reply]:
    job = child.record.ref
    owner = {"apiVersion": job.api_version, "kind": job.kind, "name": job.name}
    manifest["metadata"]["ownerReferences"] = [owner | {"uid": child.record.uid}]
    reply = yield Request("get", ref)
    if reply.missing:
        return (yield Request("create", ref, manifest))
    if not reply.ok:
        return reply
    if ownership.attempt_of(reply.body, ref, index.cluster) != child.key:
        return Reply(409, message=f"there is a {ref} that hyperfed didn't create")
    if reply.body.get("spec") == manifest.get("spec"):
        return reply
    return (yield Request("replace", ref, reply.body | {"spec": manifest.get("spec")}))


def _remove(index: AttemptIndex, child: Child) -> Action[None]:
    """Delete the policy of a finished job, since other pods will get the addresses in it."""
    found = _read(index, child, child.policy)
    assert found
    reply = yield Request("get", found[0])
    if reply.ok and ownership.attempt_of(reply.body, found[0], index.cluster) == child.key:
        reply = yield Request("delete", found[0], uid=reply.body["metadata"]["uid"])
    if reply.ok or reply.missing:
        child.policy = b""
    else:
        child.policy_retry.later(index.workqueue.now)
