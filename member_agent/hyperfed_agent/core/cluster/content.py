"""Decides whether a member's own object can be used in place of the hub's of the same name."""

import base64

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.volumes import size_of
from hyperfed_agent.core import ownership
from hyperfed_agent.core.cluster import services
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import (
    CLAIM,
    CONFIG_MAP,
    OPTIONAL,
    SECRET,
    SERVICE,
    SERVICE_ACCOUNT,
)

# Each cluster has its own, with its own CA.
_IN_EVERY_NAMESPACE = "kube-root-ca.crt"
_DEFAULTS = (
    *(("allocationMode", "ExactCount"), ("allocationMode", "Single"), ("count", 1)),
    *(("operator", "Equal"), ("protocol", "TCP"), ("replicas", 1)),
    *(("groupName", "default"), ("numNodes", 1), ("scheduleTimeoutSeconds", 60), ("mode", "hard")),
    *(("mpiImplementation", "OpenMPI"), ("sshAuthMountPath", "/root/.ssh")),
    *(("numProcPerNode", 1), ("numProcPerNode", "auto"), ("runLauncherAsNode", False)),
)
"""What API servers fill in. One that is missing here only makes equal objects seem to differ."""
_EMPTY: tuple[object, ...] = (None, "", [], {})
_POLICIES = ("torch", "mpi", "jax", "xgboost", "flux", "volcano", "coscheduling")
"""The fields of a training runtime that say something even when they are empty."""


def differs(ref: Ref, wanted: Json, live: Json) -> bool:
    """Compare their content. Any Namespace, Queue or PriorityClass of that name will do."""
    if ownership.annotations(wanted).get(marks.USE_EXISTING) == "true":
        return False
    if ref.type == CONFIG_MAP:
        fields = () if ref.name == _IN_EVERY_NAMESPACE else ("data", "binaryData")
        return any((wanted.get(field) or {}) != (live.get(field) or {}) for field in fields)
    if ref.type == SECRET:
        return _secret(wanted) != _secret(live)
    if ref.type == SERVICE:
        return not services.serves(wanted, live)
    if ref.type == CLAIM:
        return not _claim_serves(wanted, live)
    if ref.type in OPTIONAL:
        return _explicit(wanted.get("spec")) != _explicit(live.get("spec"))
    # Controllers add to an account, so it only has to have all that the hub's has.
    return ref.type == SERVICE_ACCOUNT and not _account(wanted) <= _account(live)


def _claim_serves(wanted: Json, live: Json) -> bool:
    """A claim only has to offer all that the hub's asks for. Its cluster fills in the rest."""
    asked, has = ({"volumeMode": "Filesystem"} | obj["spec"] for obj in (wanted, live))
    exact = asked.keys() - {"accessModes", "resources", "dataSource", "dataSourceRef"}
    return (
        size_of(live) >= size_of(wanted)
        and set(has["accessModes"]) >= set(asked["accessModes"])
        and all(asked[field] == has.get(field) for field in exact)
    )


def _explicit(value: object) -> object:
    """The value without empty fields and defaults."""
    if isinstance(value, list):
        return list(map(_explicit, value))
    if not isinstance(value, dict):
        return value
    fields = ((key, _explicit(item)) for key, item in value.items() if (key, item) not in _DEFAULTS)
    kept = {key: item for key, item in fields if item not in _EMPTY or key in _POLICIES}
    # A request that is left out equals the limit, and the hub writes both for an accelerator.
    if isinstance(limits := kept.get("limits"), dict):
        requests = kept.get("requests")
        kept["requests"] = limits | (requests if isinstance(requests, dict) else {})
    return kept


def _secret(obj: Json) -> tuple[str, dict[str, bytes]]:
    data = {key: base64.b64decode(text) for key, text in (obj.get("data") or {}).items()}
    data |= {key: text.encode() for key, text in (obj.get("stringData") or {}).items()}
    return obj.get("type") or "Opaque", data


def _account(obj: Json) -> set[tuple[str, object]]:
    """What a ServiceAccount grants. Annotations count, since they may give it a cloud identity."""
    own = ("hyperfed.io/", "kubectl.kubernetes.io/")
    facts: set[tuple[str, object]] = {
        item for item in ownership.annotations(obj).items() if not item[0].startswith(own)
    }
    facts.update(("pull", item.get("name")) for item in obj.get("imagePullSecrets") or ())
    return facts | {("automount", obj.get("automountServiceAccountToken") is not False)}
