"""Checks a pod template against a table of Kubernetes' field names and types."""

from functools import cache
from pathlib import Path
from typing import Any

import orjson

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import PASSED_ON, Report, at, unknown_key_hint, wrong_type

_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "string": ((str,), "a string"),
    "integer": ((int,), "a whole number"),
    "boolean": ((bool,), "a boolean"),
    "port": ((int, str), "a port's number or name"),
}


@cache
def _table() -> dict[str, tuple[dict[str, str], list[str]]]:
    """For each type, the types of its fields and the names of the required ones."""
    table = orjson.loads(Path(__file__).with_suffix(".json").read_bytes())
    return {
        name: (
            {field: kind.lstrip("!") for field, kind in fields.items()},
            [field for field, kind in fields.items() if kind.startswith("!")],
        )
        for name, fields in table.items()
    }


def known_fields(kind: str) -> dict[str, str]:
    return _table()[kind][0]


def check_fields(
    value: Json, kind: str, path: str, report: Report, outer: tuple[Json, ...] = ()
) -> None:
    """Refuse wrong types and warn of unknown keys. `outer` has the fields of the levels above."""
    fields, required = _table()[kind]
    for key in required:
        if key not in value:
            report.malformed(f"{path}.{key}", "is required")
    levels = (*outer, fields)
    for key, item in value.items():
        if key not in fields:
            _unknown(key, kind, at(path, key), report, outer)
        elif fields[key] != "string" or type(item) is not str:
            value[key] = _checked(item, fields[key], f"{path}.{key}", report, levels)


def _checked(value: Any, kind: str, path: str, report: Report, outer: tuple[Json, ...]) -> Any:
    if kind in _SCALARS:
        types, expected = _SCALARS[kind]
        if type(value) not in types:
            report.malformed(path, *wrong_type(expected, value))
        elif type(value) is int and abs(value) >= 2**31 and not path.endswith("econds"):
            # Only some durations may use more than 32 bits.
            report.malformed(path, "is too large")
    elif kind == "quantity":
        if fault := names.quantity(value):
            report.malformed(path, fault)
        else:
            return tidy_quantity(value)
    elif kind.startswith("[]"):
        if isinstance(value, list):
            inner = kind[2:]
            return [_checked(v, inner, f"{path}[{i}]", report, outer) for i, v in enumerate(value)]
        report.malformed(path, *wrong_type("a list", value))
    elif kind != "any":
        return _checked_mapping(value, kind, path, report, outer)
    return value


def _checked_mapping(
    value: Any, kind: str, path: str, report: Report, outer: tuple[Json, ...]
) -> Any:
    if not isinstance(value, dict):
        report.malformed(path, *wrong_type("a mapping", value))
    elif kind.startswith("{}"):
        return {k: _checked(v, kind[2:], at(path, k), report, outer) for k, v in value.items()}
    else:
        check_fields(value, kind, path, report, outer)
    return value


def tidy_quantity(value: str | int | float) -> str | int:
    """Write a fraction as a string: a CRD's schema takes `cpu: "0.5"`, but not `cpu: 0.5`."""
    return value if isinstance(value, int) else str(value).strip()


def _unknown(key: str, kind: str, path: str, report: Report, outer: tuple[Json, ...]) -> None:
    if kind == "ResourceRequirements" and names.is_resource(key):
        message = "a resource belongs under limits or requests"
        report.error(path, message, "is this indented too little?")
        return
    # Kubernetes won't add such a field, so every member would refuse the job.
    if f"{key}Name" in known_fields(kind):
        report.error_unless_stored(path, "is not a field", f"did you mean {key}Name?")
        return
    hint = ""
    if not report.full_of_warnings:
        table = _table()
        here = table[kind][0]
        inner = {field: kind.lstrip("[]") for field, kind in here.items()}
        below = {field: table[kind][0] for field, kind in inner.items() if kind in table}
        hint = unknown_key_hint(key, here, {field for level in outer for field in level}, below)
    report.warn(path, PASSED_ON, hint)
