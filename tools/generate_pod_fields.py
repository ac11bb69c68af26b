"""Derive the table of pod fields from the models of the installed `kubernetes` package.

The table maps each type to its fields, and each field to a type: a name from the table, a scalar,
`[]T` for a list or `{}T` for a map. A leading `!` marks a required field.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from kubernetes.client import models

TARGET = (
    Path(__file__).resolve().parent.parent / "sdk/hyperfed/manifests/validation/pod_fields.json"
)
ROOTS = ("V1PodTemplateSpec", "V1PersistentVolumeClaimSpec")
SCALARS = {
    "str": "string",
    "datetime": "string",
    "int": "integer",
    "bool": "boolean",
    "object": "any",
}
# The models don't tell quantities from strings, or a port's number-or-name from anything at all.
QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}


def short(model: str) -> str:
    return model.rpartition("V1")[2]


def describe(field: str, declared: str, pending: list[str]) -> str:
    if match := re.fullmatch(r"List\[(.+)\]", declared):
        return "[]" + describe(field, match[1], pending)
    if match := re.fullmatch(r"Dict\[str, (.+)\]", declared):
        return "{}" + describe(field, match[1], pending)
    if declared == "str" and field in QUANTITIES:
        return "quantity"
    if declared == "object" and field == "port":
        return "port"
    if declared in SCALARS:
        return SCALARS[declared]
    pending.append(declared)
    return short(declared)


def render() -> str:
    table: dict[str, dict[str, str]] = {}
    pending = list(ROOTS)
    while pending:
        name = pending.pop()
        if short(name) in table:
            continue
        model = getattr(models, name)
        required = {
            field.serialization_alias or attribute
            for attribute, field in model.model_fields.items()
            if field.is_required()
        }
        table[short(name)] = {
            field: "!" * (field in required)
            + describe(field, model.openapi_types[attribute], pending)
            for attribute, field in model.attribute_map.items()
        }
    rows = (f'"{name}": {json.dumps(table[name], sort_keys=True)}' for name in sorted(table))
    return "{\n" + ",\n".join(rows) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the table is stale")
    if not parser.parse_args().check:
        TARGET.write_text(render())
    elif not TARGET.exists() or TARGET.read_text() != render():
        sys.exit(f"{TARGET.name} is stale; run make generate")


if __name__ == "__main__":
    main()
