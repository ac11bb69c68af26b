"""Edits a value deep in a manifest by copying, so that the original stays as it is."""

from collections.abc import Callable
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import Path, value_at


def edited(document: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    """Return a copy that shares everything off `path`. Missing mappings are created."""
    if not path:
        return change(document)
    step, inner = path[0], edited(value_at(document, path[:1]), path[1:], change)
    if isinstance(step, str):
        return (document or {}) | {step: inner}
    return [*document[:step], inner, *document[step + 1 :]]


def with_value(document: Json, path: Path, value: object) -> Json:
    result: Json = edited(document, path, lambda _: value)
    return result


def with_entries(document: Json, path: Path, entries: Json) -> Json:
    result: Json = edited(document, path, lambda old: (old or {}) | entries)
    return result


def without(document: Json, path: Path) -> Json:
    if value_at(document, path) is None:
        return document
    kept = {key: item for key, item in value_at(document, path[:-1]).items() if key != path[-1]}
    return with_value(document, path[:-1], kept)


def pointer(path: Path) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
