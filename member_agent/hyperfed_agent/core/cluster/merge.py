"""Builds the update of an object that we created, keeping what the member's controllers added.

The object's managedFields say which fields are ours. Server-side apply would need the `patch` verb,
which the agent's role lacks for these kinds. It would also remove the pull secrets that controllers
add to a ServiceAccount, since that list is atomic.
"""

from typing import Any

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.paths import with_value
from hyperfed.kinds.volumes import size_of
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import CLAIM, OPTIONAL, SERVICE

MANAGER = "hyperfed"
"""Our field manager. The API server takes it from the first word of our user agent."""


def updated(live: Json, wanted: Json) -> Json:
    """Merge `wanted` into `live`, and drop the fields that we set earlier and now omit."""
    ours: Json = {}
    for entry in live["metadata"].get("managedFields") or ():
        if entry.get("manager") == MANAGER and not entry.get("subresource"):
            ours = entry.get("fieldsV1") or {}
    merged = _merge(live, wanted, ours)
    kind = Ref(wanted["apiVersion"], wanted["kind"])
    if kind == CLAIM:
        # A claim can only grow.
        larger = max(live, wanted, key=size_of)
        merged |= {"spec": live["spec"] | {"resources": larger["spec"]["resources"]}}
        # The tombstone of the claim that it was made for may still be on its way.
        made_for = ownership.annotations(live).get(marks.WORKLOAD_UID, "")
        return with_value(merged, ("metadata", "annotations", marks.WORKLOAD_UID), made_for)
    if kind == SERVICE:
        # The API server keeps the node port that it gave to a port of the same name.
        return with_value(merged, ("spec", "ports"), wanted["spec"].get("ports", []))
    if kind in OPTIONAL:
        # The items of its lists have defaults, so merging would add each a second time.
        return merged | {"spec": wanted["spec"]}
    return merged


def _merge(live: Json, wanted: Json, ours: Json) -> Json:
    result = dict(wanted)
    for key, value in live.items():
        owned, want = ours.get(f"f:{key}"), wanted.get(key)
        if owned == {}:  # All of it is ours.
            continue
        if isinstance(value, dict) and isinstance(want, dict | None):
            merged = _merge(value, want or {}, owned or {})
            if merged or key in wanted or owned is None:
                result[key] = merged
        elif isinstance(value, list) and isinstance(want, list | None):
            want = want or []
            result[key] = want + [v for v in value if v not in want and not _owns(owned, v)]
        elif key not in wanted:
            result[key] = value
    return result


def _owns(owned: Json | None, item: Any) -> bool:
    key = f'k:{{"name":"{item.get("name")}"}}' if isinstance(item, dict) else f'v:"{item}"'
    return key in (owned or {})
