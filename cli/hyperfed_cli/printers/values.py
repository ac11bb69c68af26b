"""Prints and orders the values that a JSONPath finds, as kubectl does."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hyperfed.quantity import parse_quantity
from hyperfed_cli.output import CONTROL_CHARACTERS

_ESCAPED = re.compile(f"[<>&]|{CONTROL_CHARACTERS.pattern}")


def as_json(value: object, indent: int | None = None) -> str:
    separators = (",", ": " if indent else ":")
    text = json.dumps(
        value, sort_keys=True, ensure_ascii=False, indent=indent, separators=separators
    )
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_text(value: object) -> str:
    """Return the value as `-o jsonpath` prints it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else as_json(value)


def as_cell(values: Iterable[object]) -> str:
    """Return the values as `-o custom-columns` prints them."""
    return ",".join(list(map(_in_go_notation, values)) or ["<none>"])


def _in_go_notation(value: object) -> str:
    if isinstance(value, dict):
        return f"map[{' '.join(f'{k}:{_in_go_notation(value[k])}' for k in sorted(value))}]"
    if isinstance(value, list):
        return f"[{' '.join(map(_in_go_notation, value))}]"
    return "<nil>" if value is None else as_text(value)


def sort_key(values: list[Any]) -> tuple[Any, ...]:
    """What is missing comes first. Quantities, such as 500Mi, go by their size."""
    if not values or values[0] is None:
        return (0,)
    if isinstance(value := values[0], int | float):
        return 1, value
    text = as_text(value)
    with suppress(ValueError):
        return 2, parse_quantity(text)
    return 3, text
