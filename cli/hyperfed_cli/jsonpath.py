"""Evaluates kubectl's dialect of JSONPath.

The libraries for Python speak other dialects: they lack its templates with `range`, its escaped
dots and its order of results.
"""

import codecs
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from hyperfed.errors import InvalidError

Step = Callable[[list[Any]], list[Any]]

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_KEY = r"(?:[^\s.,\[\]$@{}\\]|\\.)"
_TOKEN = re.compile(
    rf"""(?P<skipped>[ @$]+)
    | \[\?\((?P<filter>(?:{_QUOTED}|[^"')])*)\)\]
    | \[(?P<brackets>(?:{_QUOTED}|[^"'\]])*)\]
    | \.\.(?P<descent>(?:\w{_KEY}*)?)
    | \.(?P<field>{_KEY}*)
    | (?P<text>{_QUOTED})
    | (?P<number>[-+]?\d+(?:\.\d+)?)
    | (?P<truth>true|false)\b""",
    re.VERBOSE | re.ASCII,
)
_PART = re.compile(rf"""(?P<text>[^{{]+)|\{{(?P<action>(?:{_QUOTED}|\\.|[^"'{{}}\\])*)\}}""")
_RANGE = re.compile(r"range(?![\w-])(.*)", re.DOTALL)
_SLICE = re.compile(r"(-?\d{1,18})?:(-?\d{1,18})?(?::(-?\d{1,18})?)?")
_COMPARISON = re.compile(r"([^!<>=]+)([!<>=~]+)(.+)")
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\"']|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2})""")
_OPERATORS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_OPERATORS |= {">": operator.gt, ">=": operator.ge}
_DEEPEST = 50


class Path:
    """One expression, such as `.status.children[*].cluster`. A missing key gives no result."""

    def __init__(self, text: str) -> None:
        self._steps = list(_steps(text))

    @classmethod
    def relaxed(cls, text: str) -> "Path":
        """Read the path of a column or of `--sort-by`, which needs no braces and no first dot."""
        inner = text[1:-1] if text.startswith("{") and text.endswith("}") else text
        if not inner:
            raise InvalidError("the path is empty; write one like .metadata.name")
        return cls(inner if inner[0] in ".[$@" else f".{inner}")

    def find(self, data: object) -> list[Any]:
        values = [data]
        for step in self._steps:
            values = step(values)
        return values


class _Loop(NamedTuple):
    over: Path
    body: list["str | Path | _Loop"]


class Template:
    """Text with expressions in braces, and loops from `{range PATH}` to `{end}`."""

    def __init__(self, text: str) -> None:
        self._parts: list[str | Path | _Loop] = []
        open_bodies, at = [self._parts], 0
        while at < len(text):
            if not (part := _PART.match(text, at)):
                raise InvalidError(f"a brace or a quote isn't closed in {text[at:][:60]}")
            at, action = part.end(), (part["action"] or "").strip()
            if part["text"]:
                open_bodies[-1].append(part["text"])
            elif action == "end":
                if len(open_bodies) == 1:
                    raise InvalidError("an {end} has no {range}")
                open_bodies.pop()
            elif head := _RANGE.fullmatch(action):
                if len(open_bodies) > _DEEPEST:
                    raise InvalidError(f"ranges may be nested at most {_DEEPEST} deep")
                open_bodies[-1].append(loop := _Loop(Path(head[1]), []))
                open_bodies.append(loop.body)
            else:
                open_bodies[-1].append(Path(action))

    def results(self, data: object) -> Iterator[list[Any]]:
        """Yield the values of each expression and each piece of text, in the order of printing."""
        return _results(self._parts, data)


def _results(parts: Sequence[str | Path | _Loop], data: object) -> Iterator[list[Any]]:
    for part in parts:
        if isinstance(part, _Loop):
            for each in part.over.find(data):
                yield from _results(part.body, each)
        else:
            yield [part] if isinstance(part, str) else part.find(data)


def _steps(text: str) -> Iterator[Step]:
    at = 0
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            hint = "; a field begins with a dot" * text[at].isalpha()
            raise InvalidError(f"can't read {text[at:][:60]!r} in the path {text[:200]}{hint}")
        at, body = token.end(), token[token.lastgroup or 0]
        match token.lastgroup:
            case "filter":
                yield _filter(body)
            case "brackets":
                choices = re.findall(rf"(?:{_QUOTED}|[^,])+", body) or [""]
                yield partial(_union, [_subscript(choice.strip()) for choice in choices])
            case "descent":
                yield _descendants
                yield from [_key(body)] if body else ()
            case "field":
                yield _key(body)
            case "text":
                yield partial(_constant, _unquoted(body))
            case "number":
                yield partial(_constant, float(body) if "." in body else int(body[:100]))
            case "truth":
                yield partial(_constant, body == "true")


def _unquoted(text: str) -> str:
    return _ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), text[1:-1])


def _constant(constant: object, values: list[Any]) -> list[Any]:
    return [constant] * len(values)


def _union(choices: Sequence[Step], values: list[Any]) -> list[Any]:
    return [found for choice in choices for found in choice(values)]


def _key(text: str) -> Step:
    if text == "*":
        return lambda values: [child for value in values for child in _children(value)]
    key = text.replace("\\", "")
    return lambda values: [v[key] for v in values if isinstance(v, dict) and key in v]


def _children(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _descendants(values: list[Any]) -> list[Any]:
    found = []
    for value in values:
        if children := _children(value):
            found += [value, *_descendants(children)]
    return found


def _lists(values: list[Any]) -> Iterator[list[Any]]:
    for value in values:
        if isinstance(value, list):
            yield value
        elif value is not None:
            raise InvalidError("the path has an index or a filter on something that isn't a list")


def _subscript(text: str) -> Step:
    if re.fullmatch(_QUOTED, text):
        return _key(text[1:-1])
    if re.fullmatch(r"-?\d{1,18}", text):
        return partial(_slice, int(text), int(text) + 1 or None, 1)
    if not (bounds := _SLICE.fullmatch(":" if text == "*" else text)):
        raise InvalidError(f"[{text[:60]}] is no index, slice, quoted key or [?(FILTER)]")
    start, end, step = (None if bound is None else int(bound) for bound in bounds.groups())
    if step is not None and step <= 0:
        raise InvalidError(f"the step in [{text}] must be above 0")
    return partial(_slice, start, end, step)


def _slice(start: int | None, end: int | None, step: int | None, values: list[Any]) -> list[Any]:
    found = []
    for items in _lists(values):
        size = len(items)
        if (start and not -size <= start < size + (end is None)) or (end and abs(end) > size):
            raise InvalidError(f"an index in the path is out of bounds for a list of {size}")
        found += items[start:end:step]
    return found


def _filter(text: str) -> Step:
    test: Callable[[object], object]
    if not (parts := _COMPARISON.fullmatch(text)):
        test = Path(text).find
    elif parts[2] in _OPERATORS:
        test = partial(_compare, Path(parts[1]), parts[2], Path(parts[3]))
    else:
        raise InvalidError(f"a filter has no operator {parts[2]}; use {' '.join(_OPERATORS)}")
    return lambda values: [item for items in _lists(values) for item in items if test(item)]


def _compare(left: Path, sign: str, right: Path, item: object) -> bool:
    sides = left.find(item), right.find(item)
    if not all(sides):
        return False
    if any(len(side) > 1 for side in sides):
        raise InvalidError("each side of a filter must have one value, and one has several")
    [one], [other] = sides
    types = {type(one), type(other)}
    if not (types <= {int, float} or types in ({str}, {bool})):
        raise InvalidError(f"a filter can't compare {one!r:.60} with {other!r:.60}")
    return bool(_OPERATORS[sign](one, other))
