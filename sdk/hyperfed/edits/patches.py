"""Applies the two types of patch that the hub doesn't: JSON Patch, and strategic merge patch."""

from collections.abc import Iterator
from typing import Any, Literal

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.report import at
from hyperfed.registry import Kind, kind_of

PatchType = Literal["merge", "json", "strategic"]

_DIRECTIVE = "$patch"
_BY_NAME = (
    "containers",
    "initContainers",
    "ephemeralContainers",
    "env",
    "volumes",
    "imagePullSecrets",
    "schedulingGates",
    "resourceClaims",
)
_MERGE_KEYS = dict.fromkeys(_BY_NAME, "name") | {
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "ports": "containerPort",
}
_OWN_KEYS = {"Service": {"ports": "port"}, "ServiceAccount": {"secrets": "name"}}
_OTHER_TYPES = "type merge replaces the whole list, and type json changes one entry"


def patched(obj: Json, patch: Any, form: PatchType) -> Json:
    """Return a patched copy. Raises InvalidError if the patch doesn't fit."""
    result = _json_patched(obj, patch) if form == "json" else _strategically_patched(obj, patch)
    if not (isinstance(result, dict) and isinstance(result.get("metadata"), dict)):
        raise InvalidError("the patch leaves no object with metadata")
    return result


def _json_patched(obj: Json, patch: Any) -> Any:
    import jsonpatch
    from jsonpointer import JsonPointerException

    if not (isinstance(patch, list) and all(isinstance(step, dict) for step in patch)):
        example = '[{"op": "replace", "path": "/spec/...", "value": 2}]'
        raise InvalidError(f"a patch of type json is a list of operations, such as {example}")
    for number, step in enumerate(patch, start=1):
        where = f"operation {number} ({step.get('op')!s:.20} {step.get('path')!s:.200})"
        try:
            obj = jsonpatch.apply_patch(obj, [step])
        except jsonpatch.JsonPatchTestFailed:
            raise InvalidError(f"{where}: the test failed") from None
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError) as error:
            # The library's message may go on to quote the whole object.
            raise InvalidError(f"{where}: {str(error).partition(' in {')[0][:200]}") from None
    return obj


def _strategically_patched(obj: Json, patch: Any) -> Any:
    if not isinstance(patch, dict):
        raise InvalidError("a patch is an object; a list of operations needs type json")
    kind = kind_of(obj)
    # Kubernetes has merge keys only for its own kinds, and refuses this type for all others.
    if _is_custom(kind) and (path := next(_lists_in(patch, ""), "")):
        message = f"a strategic patch can't merge the lists of a {kind.key}"
        raise InvalidError([Problem(message, path, _OTHER_TYPES)])
    return _merge(obj, patch, _OWN_KEYS.get(kind.name, _MERGE_KEYS), "")


def _is_custom(kind: Kind) -> bool:
    return kind.group not in ("", "apps", "batch") and not kind.group.endswith(".k8s.io")


def _lists_in(value: object, path: str) -> Iterator[str]:
    if isinstance(value, list):
        yield path
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _lists_in(inner, at(path, key))


def _merge(base: Any, patch: Json, keys: dict[str, str], path: str) -> Json | None:
    directive = patch.get(_DIRECTIVE)
    if directive not in (None, "replace", "delete"):
        raise InvalidError([Problem("must be replace or delete", at(path, _DIRECTIVE))])
    if directive == "delete":
        return None
    result = dict(base) if isinstance(base, dict) and not directive else {}
    for field, value in patch.items():
        if field == _DIRECTIVE:
            continue
        if field.startswith("$"):
            raise InvalidError([Problem("isn't supported", at(path, field), _OTHER_TYPES)])
        if isinstance(value, dict):
            value = _merge(result.get(field), value, keys, at(path, field))
        elif isinstance(value, list) and field in keys:
            value = _merge_list(result.get(field) or [], value, keys[field], keys, at(path, field))
        result[field] = value
    return {field: value for field, value in result.items() if value is not None}


def _merge_list(
    base: list[Json], patch: list[Any], key: str, keys: dict[str, str], path: str
) -> list[Json]:
    replacing = {_DIRECTIVE: "replace"}
    base = [] if replacing in patch else base
    positions = {entry.get(key): n for n, entry in reversed(list(enumerate(base)))}
    changed: dict[object, Json | None] = {}
    for n, entry in enumerate(patch):
        if entry == replacing:
            continue
        if not (isinstance(entry, dict) and isinstance(name := entry.get(key), str | int)):
            raise InvalidError([Problem(f"needs {key}, by which entries are merged", at(path, n))])
        old = changed.get(name, base[positions[name]] if name in positions else None)
        changed[name] = _merge(old, entry, keys, at(path, n))
    # As in Kubernetes, an untouched entry goes before a patched one only if it did so already.
    untouched = [
        (n, entry)
        for n, entry in enumerate(base)
        if entry.get(key) not in changed or (changed[entry[key]] and n != positions[entry[key]])
    ]
    result = []
    for label, new in changed.items():
        while new and untouched and untouched[0][0] < positions.get(label, 0):
            result.append(untouched.pop(0)[1])
        result += [new] if new else []
    return result + [entry for _, entry in untouched]
