"""Keeps the NetworkPolicy that lets a job's pods in other children and clusters reach its own.

It only admits, so it can come after the job, which owns it and takes it along when it goes.
"""

import orjson

from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref, cause
from hyperfed_agent.core.requests import Errand, Reply, Request
from hyperfed_agent.core.resources import NETWORK_POLICY
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import Roster


def reconcile(roster: Roster, child: Child) -> None:
    """An order without one leaves it be: a restored hub doesn't know of it."""
    wanted = child.order.network_policy if child.order else b""
    if child.record.ended:
        errand = _remove(roster, child) if child.policy else None
    else:
        due = wanted and wanted != child.policy and child.record.uid and not child.record.deleted
        errand = _write(roster, child, wanted) if due else None
    if errand is None:
        child.policy_setback = None
    elif roster.agenda.reached(child.key, child.policy_retry.due):
        # Its own lock, so that it never delays the deletion that a fence calls for.
        lock = NETWORK_POLICY.at(child.record.ref.namespace, child.record.ref.name)
        roster.agenda.start(child.key, lock, errand)


def _read(roster: Roster, child: Child, text: bytes) -> tuple[Ref, Json] | None:
    try:
        manifest = orjson.loads(text)
        ref = ownership.ref_of(NETWORK_POLICY, manifest)
        marked = ownership.attempt_of(manifest, ref, roster.cluster) == child.key
    except (orjson.JSONDecodeError, AttributeError, TypeError):
        return None
    return (ref, manifest) if marked and ref.namespace == child.record.ref.namespace else None


def _write(roster: Roster, child: Child, wanted: bytes) -> Errand[None]:
    if bar := roster.bar(child.record.ref):
        reply = Reply(403, message=bar)
    elif found := _read(roster, child, wanted):
        reply = yield from _put(roster, child, *found)
    else:
        reply = Reply(400, message="the hub's manifest isn't marked as this attempt's")
    if reply.ok:
        child.policy, child.policy_retry.failures = wanted, 0
    else:
        message = f"its siblings are shut out, since their NetworkPolicy failed: {reply.message}"
        child.policy_setback = cause("NetworkPolicyFailed", message)
        child.policy_retry.later(roster.agenda.now)


def _put(roster: Roster, child: Child, ref: Ref, manifest: Json) -> Errand[Reply]:
    job = child.record.ref
    owner = {"apiVersion": job.api_version, "kind": job.kind, "name": job.name}
    manifest["metadata"]["ownerReferences"] = [owner | {"uid": child.record.uid}]
    reply = yield Request("get", ref)
    if reply.missing:
        return (yield Request("create", ref, manifest))
    if not reply.ok:
        return reply
    if ownership.attempt_of(reply.body, ref, roster.cluster) != child.key:
        return Reply(409, message=f"there is a {ref} that hyperfed didn't create")
    if reply.body.get("spec") == manifest.get("spec"):
        return reply
    return (yield Request("replace", ref, reply.body | {"spec": manifest.get("spec")}))


def _remove(roster: Roster, child: Child) -> Errand[None]:
    """The addresses that it names go to other pods in time."""
    found = _read(roster, child, child.policy)
    assert found
    reply = yield Request("get", found[0])
    if reply.ok and ownership.attempt_of(reply.body, found[0], roster.cluster) == child.key:
        reply = yield Request("delete", found[0], uid=reply.body["metadata"]["uid"])
    if reply.ok or reply.missing:
        child.policy = b""
    else:
        child.policy_retry.later(roster.agenda.now)
