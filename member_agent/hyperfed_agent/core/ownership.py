"""Reads the marks on an object: the labels and annotations that say hyperfed created it.

Anyone may have edited them, so nothing here raises.
"""

import hashlib
from collections.abc import Iterable

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core.model import Attempt, Ref, valid_fence
from hyperfed_agent.core.resources import DEPENDENCIES, POD_GROUPS, QUEUE, is_namespaced


def annotations(obj: Json) -> dict[str, str]:
    return (obj.get("metadata") or {}).get("annotations") or {}


def ref_of(kind: Ref, obj: Json) -> Ref:
    metadata = obj.get("metadata") or {}
    return kind.at(metadata.get("namespace", ""), metadata.get("name", ""))


def is_ours(obj: Json, ref: Ref, cluster: str) -> bool:
    labels = (obj.get("metadata") or {}).get("labels") or {}
    found = annotations(obj)
    return (
        labels.get(marks.MANAGED) == "true"
        and found.get(marks.CLUSTER) == cluster
        and found.get(marks.OBJECT, "").removeprefix("/")
        == f"{ref.namespace}/{ref.name}".removeprefix("/")
    )


def attempt_of(obj: Json, ref: Ref, cluster: str) -> Attempt | None:
    found = annotations(obj)
    workload, child = found.get(marks.WORKLOAD_UID), found.get(marks.CHILD)
    number = _count(found.get(marks.ATTEMPT, ""))
    if workload and child and number is not None and is_ours(obj, ref, cluster):
        return Attempt(workload, child, number)
    return None


def controller_of(obj: Json) -> Json:
    """The reference to whatever controls it, or an empty one."""
    owners = (obj.get("metadata") or {}).get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def type_label(kind: Ref) -> str:
    return hashlib.blake2b(f"{kind.api_version}/{kind.kind}".encode(), digest_size=8).hexdigest()


def is_copy(obj: Json, kind: Ref) -> bool:
    """Whether the object only looks like a child.

    It may be a child seen through another API version, or an object to which an operator copied a
    child's marks.
    """
    label = ((obj.get("metadata") or {}).get("labels") or {}).get(marks.TYPE)
    return label is not None and label != type_label(kind)


def owned_objects_of(obj: Json, namespace: str) -> tuple[Ref, ...]:
    refs = []
    for entry in annotations(obj).get(marks.COMPANIONS, "").split(","):
        api_kind, _, name = entry.rpartition("/")
        api_version, _, kind = api_kind.rpartition("/")
        if name and Ref(api_version, kind) in POD_GROUPS:
            refs.append(Ref(api_version, kind, namespace, name))
    return tuple(refs)


def owned_objects_text(refs: Iterable[Ref]) -> str:
    return ",".join(f"{ref.api_version}/{ref.kind}/{ref.name}" for ref in refs)


def revision_of(obj: Json) -> int:
    return _count(annotations(obj).get(marks.REVISION, "")) or 0


def fence_of(obj: Json) -> float:
    try:
        return valid_fence(float(annotations(obj).get(marks.FENCE, 0)))
    except ValueError:
        return 0.0


def fence_text(seconds: float) -> str:
    return repr(seconds).removesuffix(".0")


def needs_of(obj: Json, namespace: str) -> tuple[Ref, ...]:
    needs: list[Ref] = []
    for entry in annotations(obj).get(marks.NEEDS, "").split(","):
        kind_name, _, name = entry.strip().partition("/")
        kind = DEPENDENCIES.get(kind_name)
        # A job of an earlier release also lists its Queue's ancestors. Their copies hold the
        # fleet's guarantees, and must not stay for as long as it runs.
        if kind and not (kind == QUEUE and any(need.type == QUEUE for need in needs)):
            needs.append(kind.at(namespace if is_namespaced(kind) else "", name))
    return tuple(needs)


def _count(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
