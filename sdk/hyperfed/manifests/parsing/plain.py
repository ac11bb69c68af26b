"""Copies untrusted data into plain JSON values, within the size limits."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.limits import (
    MAX_DEPTH,
    MAX_OBJECT_BYTES,
    OBJECT_TOO_LARGE,
    TOO_DEEP,
)
from hyperfed.manifests.validation.report import at, wrong_type

_INT64 = 2**63


class _NotJsonError(Exception):
    """Collects its path as it propagates, so that valid input pays nothing for paths."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.steps: list[str | int] = []


def number(value: int | float) -> int | float:
    """Return the number as Go's JSON would: 2.0 is an integer, and 10**30 is not."""
    if -_INT64 <= value < _INT64:
        return int(value) if value == int(value) else float(value)
    if not abs(value) < 1e308 or math.isnan(value):
        raise ValueError("a number must be finite")
    return float(value)


class _Copier:
    def __init__(self, verbatim: str | None) -> None:
        self._verbatim = verbatim
        # A lower bound on the size. It stops the walk through data that shares or repeats its
        # parts.
        self._size = 0

    def copy(self, value: object, depth: int, keep_nulls: bool) -> Any:
        if self._size > MAX_OBJECT_BYTES:
            raise InvalidError(OBJECT_TOO_LARGE)
        if isinstance(value, str):
            self._size += len(value) + 3
            return str.__str__(value)
        self._size += 2
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            try:
                return number(value)
            except ValueError as error:
                raise _NotJsonError(str(error)) from None
        if depth > MAX_DEPTH:
            raise InvalidError(TOO_DEEP)
        if isinstance(value, list | tuple):
            return self._sequence(value, depth + 1, keep_nulls)
        if isinstance(value, dict | Mapping):
            return self._mapping(value, depth + 1, keep_nulls)
        raise _NotJsonError(f"a {type(value).__name__} can't be written as JSON")

    def _sequence(self, items: list[Any] | tuple[Any, ...], depth: int, nulls: bool) -> list[Any]:
        result: list[Any] = []
        try:
            for item in items:
                result.append(self.copy(item, depth, nulls))
        except _NotJsonError as error:
            error.steps.append(len(result))
            raise
        return result

    def _mapping(self, mapping: Mapping[Any, Any], depth: int, keep_nulls: bool) -> Json:
        result = {}
        for key, item in mapping.items():
            if not isinstance(key, str):
                raise _NotJsonError("every key must be a string")
            self._size += len(key) + 3
            if item is not None or keep_nulls:
                try:
                    copy = self.copy(item, depth, keep_nulls or key == self._verbatim)
                except _NotJsonError as error:
                    error.steps.append(key)
                    raise
                result[str.__str__(key)] = copy
            elif ":" in key:
                # `{nvidia.com/gpu:8}` is one key with no value, and must not vanish as a null.
                raise _NotJsonError("an entry has no value; is a space missing after its colon?")
        return result


def plain_copy(value: object, *, verbatim: str | None = None) -> Json:
    """Copy an object without its null fields. They stay only below a key named `verbatim`."""
    if not isinstance(value, Mapping):
        raise InvalidError("a document " + wrong_type("a mapping", value)[0])
    try:
        result: Json = _Copier(verbatim).copy(value, 1, keep_nulls=False)
    except _NotJsonError as error:
        path = ""
        for step in reversed(error.steps):
            path = at(path, step)
        raise InvalidError([Problem(error.message, path)]) from None
    check_size(result)
    return result


def check_size(obj: Json) -> None:
    try:
        size = len(orjson.dumps(obj))
    except orjson.JSONEncodeError:
        raise InvalidError("the object has text that is not valid Unicode") from None
    if size > MAX_OBJECT_BYTES:
        raise InvalidError(OBJECT_TOO_LARGE)


def mapping_at(parent: Json, key: str) -> Json:
    """Return the mapping under `key`, or an empty one if something else is there."""
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def mappings_at(parent: Json, key: str, path: str) -> Iterator[tuple[str, Json]]:
    """Yield the path and value of each mapping in the list under `key`, and skip the rest."""
    items = parent.get(key)
    if isinstance(items, list):
        for index, item in enumerate(items):
            if isinstance(item, dict):
                yield f"{path}.{key}[{index}]", item
