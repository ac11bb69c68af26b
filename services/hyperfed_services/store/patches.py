"""Implements JSON Merge Patch (RFC 7386), and tracks which fields patches have set."""

from hyperfed.jsontypes import Json


def merge_patch(target: Json, patch: Json, *, prune: bool = False) -> Json:
    """Changes neither argument, and adds no map only to remove from it.

    An empty map may mean something, as a runtime's `torch: {}` does. So one that a removal leaves
    empty goes only with `prune`.
    """
    result = dict(target)
    for key, value in patch.items():
        if isinstance(value, dict):
            existed = isinstance(result.get(key), dict)
            merged = merge_patch(result[key] if existed else {}, value, prune=prune)
            value = None if value and not merged and (prune or not existed) else merged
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
            inner = mentioned(value, obj[key])
            part |= {key: inner} if inner or not (value or obj[key]) else {}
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
