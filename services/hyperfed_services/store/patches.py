"""Implements JSON Merge Patch (RFC 7386), and tracks which fields patches have set."""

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


def mentioned(patch: Json, obj: Json) -> Json:
    """What `obj` holds at the places that a patch sets."""
    part: Json = {}
    for key, value in patch.items():
        if isinstance(value, dict) and isinstance(obj.get(key), dict):
            part |= {key: inner} if (inner := mentioned(value, obj[key])) else {}
        elif key in obj:
            part[key] = obj[key]
    return part


def unmentioned(patch: Json, obj: Json) -> Json:
    """The part of a patch that sets what `obj` is silent about."""
    rest = {}
    for key, value in patch.items():
        if key not in obj:
            rest[key] = value
        elif isinstance(value, dict) and isinstance(obj[key], dict):
            rest |= {key: inner} if (inner := unmentioned(value, obj[key])) else {}
    return rest
