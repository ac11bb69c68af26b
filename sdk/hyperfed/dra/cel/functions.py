"""Implements the functions that Kubernetes adds to CEL for quantities and semantic versions."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hyperfed.quantity import UNIT, parse_quantity
from hyperfed.v1.cel_pb2 import Quantity, Semver

QUANTITY, SEMVER = Quantity.DESCRIPTOR.full_name, Semver.DESCRIPTOR.full_name

_NUMBER = r"(0|[1-9]\d{0,18})"
_SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([-.\w]+))?(?:\+[-.\w]+)?", re.ASCII)
_LOOSE = re.compile(r"v?(\d{1,19})(?:\.(\d{1,19})(?:\.(\d{1,19})([-+].*)?)?)?", re.ASCII)


def quantity(text: str) -> Quantity:
    return Quantity(thousandths=parse_quantity(text))


def semver(text: str, normalize: bool = False) -> Semver:
    if normalize and (loose := _LOOSE.fullmatch(text)):
        text = ".".join(str(int(part or 0)) for part in loose.groups()[:3]) + (loose[4] or "")
    if not (match := _SEMVER.fullmatch(text)):
        raise ValueError(f"{text[:50]!r} is not a version such as 8.0.0")
    return Semver(
        major=int(match[1]), minor=int(match[2]), patch=int(match[3]), prerelease=match[4]
    )


def _accepts(parse: Callable[..., object]) -> Callable[..., bool]:
    def accepts(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except ValueError:
            return False
        return True

    return accepts


def _order(value: Quantity | Semver) -> tuple[object, ...]:
    if isinstance(value, Quantity):
        return (value.thousandths,)
    parts = [(0, int(p)) if p.isdigit() else (1, p) for p in value.prerelease.split(".")]
    return value.major, value.minor, value.patch, not value.prerelease, parts


def _compare(left: Quantity | Semver, right: Quantity | Semver) -> int:
    if type(left) is not type(right) or not isinstance(left, Quantity | Semver):
        raise ValueError("only two quantities, or two versions, can be compared")
    return (_order(left) > _order(right)) - (_order(left) < _order(right))


def _sum(left: Quantity, right: Quantity | int, sign: int) -> Quantity:
    more = right * UNIT if isinstance(right, int) else right.thousandths
    return Quantity(thousandths=left.thousandths + sign * more)


def _as_integer(value: Quantity) -> int:
    if value.thousandths % UNIT:
        raise ValueError("the quantity is not a whole number")
    return value.thousandths // UNIT


class Function(NamedTuple):
    name: str
    run: Callable[..., Any]
    returns: str
    signatures: list[tuple[str, ...]]
    is_method: bool = True


_PAIRS: list[tuple[str, ...]] = [(QUANTITY, QUANTITY), (SEMVER, SEMVER)]
_SUMS: list[tuple[str, ...]] = [(QUANTITY, QUANTITY), (QUANTITY, "int")]
_VERSIONS: list[tuple[str, ...]] = [("string",), ("string", "bool")]

FUNCTIONS = (
    Function("quantity", quantity, QUANTITY, [("string",)], False),
    Function("isQuantity", _accepts(quantity), "bool", [("string",)], False),
    Function("sign", lambda q: _compare(q, Quantity()), "int", [(QUANTITY,)], False),
    Function("semver", semver, SEMVER, _VERSIONS, False),
    Function("isSemver", _accepts(semver), "bool", _VERSIONS, False),
    Function("compareTo", _compare, "int", _PAIRS),
    Function("isGreaterThan", lambda a, b: _compare(a, b) > 0, "bool", _PAIRS),
    Function("isLessThan", lambda a, b: _compare(a, b) < 0, "bool", _PAIRS),
    Function("add", lambda a, b: _sum(a, b, 1), QUANTITY, _SUMS),
    Function("sub", lambda a, b: _sum(a, b, -1), QUANTITY, _SUMS),
    Function("isInteger", lambda q: not q.thousandths % UNIT, "bool", [(QUANTITY,)]),
    Function("asInteger", _as_integer, "int", [(QUANTITY,)]),
    Function("asApproximateFloat", lambda q: q.thousandths / UNIT, "double", [(QUANTITY,)]),
    Function("major", lambda version: version.major, "int", [(SEMVER,)]),
    Function("minor", lambda version: version.minor, "int", [(SEMVER,)]),
    Function("patch", lambda version: version.patch, "int", [(SEMVER,)]),
)
