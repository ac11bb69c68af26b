"""Creates or updates one dependency, such as a ConfigMap or a Queue, in the member.

An object that hyperfed didn't create is never changed. It is used as it is, or the job is refused.
"""

import re

from hyperfed import marks
from hyperfed.admission import CONTENT_DIFFERS, DEPENDENCY_REFUSED
from hyperfed.allowance import Allowance
from hyperfed.jsontypes import Json
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.cluster import content, merge, services
from hyperfed_agent.core.cluster.readers import read_object_info
from hyperfed_agent.core.model import Ref, Verdict, cause, delayed, rejected
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import (
    CONFIG_MAP,
    NAMESPACE,
    OPTIONAL,
    PRIORITY_CLASS,
    SECRET,
    SERVICE,
    is_namespaced,
)

IN_PLACE = Verdict(pb.PRESENCE_ACCEPTED)

_ALL = Allowance()
_IMMUTABLE = tuple(ref for ref, kind in OPTIONAL.items() if kind.immutable)
_REPLACEABLE = (CONFIG_MAP, SECRET, PRIORITY_CLASS, SERVICE, *_IMMUTABLE)
_QUOTES_NO_CONTENT = re.compile(
    r'secrets( "[\w.-]+")? is forbidden: (User "|exceeded quota|unable to create new content)'
    r'|namespaces "[\w-]+" not found$'
    r'|Secret in version "v1" cannot be handled as a Secret: strict decoding error: unknown field '
)


def provide(
    ref: Ref, manifest: Json, cluster: str, allowance: Allowance = _ALL, *, in_use: bool = False
) -> Action[Verdict]:
    """Put the object in place. If the hub may not write its kind, the member's own may still do.

    `in_use` says that a job which exists here relies on it.
    """
    namespace = ref.name if ref.type == NAMESPACE else ref.namespace
    if (namespace or is_namespaced(ref.type)) and (
        denial := allowance.namespace_refusal(namespace)
    ):
        return rejected("NotAllowed", denial)
    if ref.type == SECRET and (denial := allowance.secret_refusal(namespace)):
        return rejected("NotAllowed", f"{ref}: {denial}")
    if denial := allowance.privilege_refusal(manifest):
        return rejected(DEPENDENCY_REFUSED, f"{ref}: {denial}")
    denial = allowance.kind_refusal(ref.api_version, ref.kind)
    reply = yield Request("get", ref)
    if denial and reply.missing:
        return rejected("NotAllowed", f"it has no {ref}, and {denial}")
    if reply.missing:
        return _verdict(ref, (yield Request("create", ref, manifest)))
    if not reply.ok:
        return _verdict(ref, reply)
    live = read_object_info(cluster, ref.type, reply.body)
    if not live.ours:
        return _differing(ref) if content.differs(ref, manifest, reply.body) else IN_PLACE
    if live.deleting:
        return delayed("Terminating", f"waiting for the earlier {ref} to go")
    if live.digest == ownership.annotations(manifest).get(marks.HASH, ""):
        return IN_PLACE
    if denial:
        return rejected("NotAllowed", f"its {ref} is out of date, and {denial}")
    return (yield from _update(ref, manifest, reply.body, in_use))


def _update(ref: Ref, manifest: Json, live: Json, in_use: bool) -> Action[Verdict]:
    if ref.type == SERVICE and services.is_headless(live) != services.is_headless(manifest):
        # An update would quietly keep the old form.
        return _verdict(ref, (yield from _recreate(ref, manifest, live["metadata"]["uid"])))
    reply = yield Request("replace", ref, merge.updated(live, manifest))
    if reply.status == 422 and ref.type in _IMMUTABLE and in_use:
        # That job's pods would lose their devices, or get others than its queue has paid for.
        return rejected(DEPENDENCY_REFUSED, f"a job there still uses an earlier {ref}")
    if reply.status == 422 and ref.type in _REPLACEABLE:
        reply = yield from _recreate(ref, manifest, live["metadata"]["uid"])
    if reply.missing and reply.body["name"] == ref.name:
        return delayed("Conflict", f"{ref} was deleted while it was being updated")
    return _verdict(ref, reply)


def _differing(ref: Ref) -> Verdict:
    """The refusal doesn't say how the objects differ, since they may be Secrets."""
    return rejected(
        CONTENT_DIFFERS,
        f"it has a {ref} of its own that differs from the hub's; rename one, "
        f"or annotate the hub's with {marks.USE_EXISTING}: \"true\" to use the cluster's",
    )


def _recreate(ref: Ref, manifest: Json, uid: str) -> Action[Reply]:
    # Delete the old object only if the new one would be accepted once the name is free.
    reply = yield Request("dry-run", ref, manifest)
    if reply.status == 409:
        reply = yield Request("delete", ref, uid=uid)
    if reply.ok:
        reply = yield Request("create", ref, manifest)
    return reply


def _verdict(ref: Ref, reply: Reply) -> Verdict:
    if reply.ok:
        return IN_PLACE
    presence, reason, message = reply.verdict(ref)
    if ref.type in OPTIONAL and presence == pb.PRESENCE_REJECTED:
        reason = DEPENDENCY_REFUSED
    # A webhook or a decoder may quote the value, whole or in part and in any encoding.
    if ref.type == SECRET and reply.status and not _QUOTES_NO_CONTENT.match(message):
        fields = ", ".join(c["field"] for c in reply.body.get("causes") or () if c.get("field"))
        reason = "SecretRefused"
        message = f"HTTP {reply.status}{f' about {fields}' if fields else ''}"
        message += " (the cluster's words are withheld, since they may quote the value)"
    return Verdict(presence, *cause(reason, f"{ref}: {message}"))
