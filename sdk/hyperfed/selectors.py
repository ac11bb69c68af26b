"""Parses and matches label selectors, both in kubectl's notation and as objects write them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0

    def __str__(self) -> str:
        if self.operator == "In" and len(self.values) == 1:
            return f"{self.key}={self.values[0]}"
        return f"{self.key} {self.operator} {', '.join(self.values)}".strip()


Selector = tuple[Requirement, ...]


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.matches(labels) for requirement in selector)


def from_labels(labels: Mapping[str, str] | None) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted((labels or {}).items()))


def from_expressions(expressions: Iterable[Json] | None) -> Selector:
    return tuple(
        Requirement(item["key"], item["operator"], tuple(item.get("values") or ()))
        for item in expressions or ()
    )


def as_expressions(selector: Selector) -> list[Json]:
    return [
        {"key": key, "operator": operator, **({"values": list(values)} if values else {})}
        for key, operator, values in selector
    ]


def from_object(selector: Json) -> Selector:
    """Read a LabelSelector: `matchLabels` and `matchExpressions`."""
    return from_labels(selector.get("matchLabels")) + from_expressions(
        selector.get("matchExpressions")
    )


_KEY = r"[A-Za-z0-9][\w./-]*"
_COMPARISON = re.compile(rf"({_KEY})\s*(==|=|!=|>|<)\s*([\w.-]*)", re.ASCII)
_MEMBERSHIP = re.compile(rf"({_KEY})\s+(in|notin)\s*\(([\w.,\s-]*)\)", re.ASCII)
_EXISTENCE = re.compile(rf"(!?)\s*({_KEY})", re.ASCII)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}
_OPERATORS |= {">": "Gt", "<": "Lt"}
_MAX_LENGTH = 4096


def parse(text: str) -> Selector:
    """Read kubectl's notation, such as `team=a,tier in (gold,silver),!spot`."""
    if len(text) > _MAX_LENGTH:
        raise InvalidError(f"a label selector may have at most {_MAX_LENGTH} characters")
    if not text.strip():
        return ()
    return tuple(_requirement(part.strip()) for part in re.split(r",(?![^()]*\))", text))


def _requirement(text: str) -> Requirement:
    if match := _COMPARISON.fullmatch(text) or _MEMBERSHIP.fullmatch(text):
        values = tuple(value.strip() for value in match[3].split(","))
        return Requirement(match[1], _OPERATORS[match[2]], values)
    if match := _EXISTENCE.fullmatch(text):
        return Requirement(match[2], "DoesNotExist" if match[1] else "Exists")
    raise InvalidError(
        f"{text!r} is not a label selector; write key=value, key!=value, key in (a,b), key or !key"
    )
