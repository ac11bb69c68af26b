"""Dry-runs one pod, to learn whether the member's admission would refuse or change it.

The real pod comes from a controller, which may add to it and has another identity. So only the
refusals of Kubernetes' own plugins are certain. A webhook's may not hold for the real pod, as when
it forbids pods that have no owner.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import orjson

from hyperfed import admission
from hyperfed.admission import PODS_REFUSED, QUOTA_EXCEEDED
from hyperfed.jsontypes import Json
from hyperfed.kinds.samples import NAME
from hyperfed.pods import read_tolerations
from hyperfed_agent.core.cluster import resource_quotas
from hyperfed_agent.core.model import Verdict, rejected
from hyperfed_agent.core.requests import Action, Reply, Request
from hyperfed_agent.core.resources import POD

_CERTAIN = re.compile(
    r"exceeded quota: |failed quota: |violates PodSecurity |pod rejected: "
    r"|(minimum|maximum) \S+ usage per (Container|Pod)|max limit to request ratio"
    r"|must be less than or equal to \S+ limit|conflict: runtimeClass"
    r"|conflicts with its namespace node label selector"
)
_NOT_OURS_TO_CREATE = re.compile(r'cannot create resource "pods"')
_MAY_COME_LATER = {
    "error looking up service account": ("serviceAccountName", "serviceAccount"),
    "no PriorityClass with name": ("priorityClassName", "priority"),
}
_GATED = ("resourceClaims", "resources", "hostUsers", "schedulingGates", "hostnameOverride")
"""Fields that an API server drops without a word while their feature gate is off."""

_MADE_UP_RESOURCE = "hyperfed.io/dry-run"


class Outcome(NamedTuple):
    change: str | None = None
    """What admission adds to the pod, encoded. None if that is unknown."""
    usage: Mapping[str, int] = {}
    """What a ResourceQuota charges."""
    refusal: Verdict | None = None
    objection: str = ""
    """The message of a refusal that may not apply to the real pod."""
    provisional: bool = False
    """The dry run failed, or passed only without something that the job needs."""


def _send(namespace: str, pod: Json) -> Action[Reply]:
    metadata = pod["metadata"] | {"name": NAME, "namespace": namespace}
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]}
    return (yield Request("dry-run", POD.at(namespace, NAME), body))


def _words(reply: Reply) -> str:
    return reply.message.removeprefix(f'pods "{NAME}" is forbidden: ')


def try_pod(
    namespace: str, manifest: bytes, *, stand_in: str, extended_tolerated: bool
) -> Action[Outcome]:
    """Dry-run the pod. If its namespace doesn't exist yet, try it in `stand_in` instead."""
    try:
        pod = orjson.loads(manifest)
        pod = {"metadata": dict(pod["metadata"]), "spec": dict(pod["spec"])}
    except (ValueError, TypeError, KeyError):
        return Outcome()
    first = reply = yield from _send(namespace, pod)
    if elsewhere := first.status == 404 and stand_in not in ("", namespace):
        reply = yield from _send(namespace := stand_in, pod)
    for words, fields in _MAY_COME_LATER.items():
        if words in reply.message and not pod["spec"].keys().isdisjoint(fields):
            pod = pod | {"spec": {k: v for k, v in pod["spec"].items() if k not in fields}}
            reply = yield from _send(namespace, pod)
    if not reply.ok:
        return _failure(first)._replace(provisional=True) if reply is not first else _failure(first)
    try:
        sent, admitted = pod["spec"], reply.body["spec"]
        change = admission.change_between(sent, admitted, extended_tolerated=extended_tolerated)
        usage = resource_quotas.usage_of(admitted)
    except (ValueError, TypeError, KeyError):
        return Outcome()
    if elsewhere:
        # Without them the job might never be sent. All else may be that namespace's own.
        change, usage = {key: change[key] for key in change.keys() & {"tolerations"}}, {}
    text = admission.encode(change)
    return Outcome(
        text if len(text) <= admission.LONGEST_CHANGE else None,
        usage,
        dropped(sent, admitted, [field for field in _GATED if sent.get(field) not in ([], {})]),
        _failure(first).objection,
        provisional=reply is not first,
    )


def dropped(sent: Json, kept: Json, fields: list[str]) -> Verdict | None:
    """A refusal, if the API server dropped any of these fields from the spec that was sent."""
    if lost := ", ".join(f"spec.{f}" for f in fields if f in sent and f not in kept):
        message = f"the API server drops {lost}; is the feature gate for that turned on there?"
        return rejected(PODS_REFUSED, message)
    return None


def _failure(reply: Reply) -> Outcome:
    if reply.ok or _NOT_OURS_TO_CREATE.search(reply.message):
        return Outcome()
    if _CERTAIN.search(reply.message) and "admission webhook" not in reply.message:
        reason = QUOTA_EXCEEDED if resource_quotas.is_used_up(reply.message) else PODS_REFUSED
        return Outcome(refusal=rejected(reason, _words(reply)))
    if admission.is_refusal(reply.message):
        return Outcome(objection=_words(reply))
    return Outcome(provisional=reply.status not in (400, 409))


def tolerates_extended(namespace: str) -> Action[bool | None]:
    """Whether ExtendedResourceToleration is on. No webhook knows of the resource that is used."""
    limits = {_MADE_UP_RESOURCE: "1", "cpu": "100m", "memory": "128Mi"}
    # It meets the strictest level of Pod Security.
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {
        "name": "main",
        "image": "hyperfed.invalid/dry-run:1",
        "resources": {"limits": limits},
        "securityContext": security,
    }
    reply = yield from _send(namespace, {"metadata": {}, "spec": {"containers": [container]}})
    if not reply.ok:
        return None
    tolerations = read_tolerations((reply.body.get("spec") or {}).get("tolerations"))
    return admission.extended_toleration(_MADE_UP_RESOURCE) in tolerations
