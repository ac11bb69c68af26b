"""Updates an object that we made, without undoing what the member's controllers added to it."""

from typing import Any

from hyperfed.jsontypes import Json

MANAGER = "hyperfed"
"""The API server files our writes under the first word of our user agent."""


def updated(live: Json, wanted: Json) -> Json:
    """`live` with `wanted` laid over it, less what we wrote earlier and want no longer."""
    ours: Json = {}
    for entry in live["metadata"].get("managedFields") or ():
        if entry.get("manager") == MANAGER and not entry.get("subresource"):
            ours = entry.get("fieldsV1") or {}
    return _merge(live, wanted, ours)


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
