"""JSON Merge Patch (RFC 7386)."""

from hyperfed.jsontypes import Json


def merge_patch(target: Json, patch: Json) -> Json:
    """Changes neither argument. A map that a removal leaves empty goes too."""
    result = dict(target)
    for key, value in patch.items():
        if isinstance(value, dict):
            inner = result.get(key)
            value = merge_patch(inner if isinstance(inner, dict) else {}, value) or None
        if value is None:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def unmentioned(patch: Json, obj: Json) -> Json:
    """The part of a patch that sets what `obj` is silent about."""
    rest = {}
    for key, value in patch.items():
        if key not in obj:
            rest[key] = value
        elif isinstance(value, dict) and isinstance(obj[key], dict):
            rest |= {key: inner} if (inner := unmentioned(value, obj[key])) else {}
    return rest
