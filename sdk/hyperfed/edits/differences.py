"""Compares versions of an object, and merges two edits of the same version."""

from typing import Any

from hyperfed import marks
from hyperfed.errors import ConflictError, InvalidError
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation.report import at
from hyperfed.registry import SECRET
from hyperfed.resources import Resource

_SET_BY_THE_HUB = ("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")


def editable(obj: Json) -> Json:
    """Return the object without what only the hub writes."""
    own = {key: value for key, value in obj.items() if key != "status"}
    if isinstance(metadata := obj.get("metadata"), dict):
        own["metadata"] = {k: v for k, v in metadata.items() if k not in _SET_BY_THE_HUB}
        if isinstance(notes := metadata.get("annotations"), dict):
            own["metadata"]["annotations"] = {k: v for k, v in notes.items() if k != marks.OUTLINE}
    return own


def merge_patch_between(old: Json, new: Json) -> Json:
    """Return the JSON Merge Patch that makes `new` of `old`."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        before = old.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            patch |= {key: inner} if (inner := merge_patch_between(before, value)) else {}
        elif value != before or type(value) is not type(before):
            patch[key] = value
    return patch


def at_version(obj: Json, version: str | None) -> Json:
    """Return the object or the patch, such that the hub refuses it after any later edit."""
    return obj | {"metadata": obj.get("metadata", {}) | {"resourceVersion": version}}


def rebased(original: Resource, ours: Json, current: Resource) -> Json:
    """Return `current` with the changes that `ours` makes to `original`."""
    base = editable(original.to_dict())
    if _identity(ours) != _identity(base):
        raise InvalidError("an edit can't change an object's kind, namespace or name")
    if current.metadata.uid != original.metadata.uid:
        raise ConflictError(f"{original.type.key} {original.name} has been replaced by a new one")
    # Hidden values can't be compared, but the generation tells whether any has changed.
    if (
        original.type is SECRET
        and current.metadata.generation != original.metadata.generation
        and merge_patch_between(base, ours).keys() & {"data", "stringData"}
    ):
        raise ConflictError("someone else has changed the Secret's values meanwhile")
    result: Json = _merged(base, ours, editable(current.to_dict()))
    return result


def _identity(obj: Json) -> tuple[object, ...]:
    metadata = mapping_at(obj, "metadata")
    group = str(obj.get("apiVersion")).rpartition("/")[0]
    return group, obj.get("kind"), metadata.get("namespace"), metadata.get("name")


def _merged(base: Any, ours: Any, theirs: Any, path: str = "") -> Any:
    """Return `base` with both edits. Raises ConflictError where they change the same field.

    None stands for an absent field.
    """
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    if isinstance(ours, dict) and isinstance(theirs, dict) and isinstance(base, dict | None):
        fields = {
            key: _merged((base or {}).get(key), ours.get(key), theirs.get(key), at(path, key))
            for key in ours | theirs
        }
        return {key: value for key, value in fields.items() if value is not None}
    if (names := _names(base)) and names == _names(ours) == _names(theirs):
        return [_merged(base[n], ours[n], theirs[n], at(path, n)) for n in range(len(names))]
    raise ConflictError(f"someone else has changed {path} meanwhile")


def _names(entries: object) -> list[object]:
    """Return what tells a list's entries apart, or nothing if they can't be paired by name."""
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        return []
    names = [entry.get("name") for entry in entries]
    return names if len(set(map(repr, names))) == len(names) else []
