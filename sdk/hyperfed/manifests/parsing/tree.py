"""Builds values that remember their lines from a parser's events, within the size limits.

An alias shares its anchor's value and is only charged for its size, so that a bomb is refused
without ever being expanded. No message quotes a value, since any file may hold a Secret.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from hyperfed.errors import InvalidError, Problem
from hyperfed.manifests.parsing import limits
from hyperfed.manifests.validation.report import TOO_MANY, show


class Token(Enum):
    SCALAR = auto()
    MAPPING = auto()
    SEQUENCE = auto()
    END = auto()
    ALIAS = auto()
    MERGE = auto()


Event = tuple[Token, Any, int, str | None]
"""What was read, a scalar's value, the line, and the anchor that is set or referred to."""

SCALAR, MAPPING, SEQUENCE, END, ALIAS, MERGE = Token
_OBJECT_SIZE = limits.MAX_OBJECT_BYTES + 1
_STEP = re.compile(r"\[([^\]]*)\]|([^.\[]+)")
_HARMLESS_KEY = re.compile(r"[-\w./]+")


class LinedDict(dict[str, Any]):
    __slots__ = ("lines",)
    lines: dict[str, int]


class LinedList(list[Any]):
    __slots__ = ("lines",)
    lines: list[int]


class Entry(NamedTuple):
    """A document or an item of a List, and the line on which it starts."""

    value: Any
    line: int = 0


def fault_at(line: int, message: str, hint: str = "") -> InvalidError:
    return InvalidError([Problem(message, hint=hint, line=line)])


class LimitError(InvalidError):
    """A size limit was passed, so the rest of the file isn't read."""

    def __init__(self, line: int, message: str, hint: str = "") -> None:
        super().__init__([Problem(message, hint=hint, line=line)])


def locate(problem: Problem, file: str, entry: Entry) -> Problem:
    """Add the file, and the line of the problem's path or of the nearest field around it."""
    node, line = entry
    for bracketed, bare in _STEP.findall(problem.path):
        step = bracketed or bare
        if isinstance(node, LinedDict) and step in node.lines:
            node, line = node[step], node.lines[step]
        elif isinstance(node, LinedList) and step.isdecimal() and int(step) < len(node):
            node, line = node[int(step)], node.lines[int(step)]
        else:
            break
    return replace(problem, file=file, line=line)


class Builder:
    """Builds documents. Faults that leave the rest readable go to `faults`; others raise."""

    def __init__(self, events: Iterator[Event], object_done: Callable[[], None]) -> None:
        self.faults: list[Problem] = []
        self._events = events
        self._object_done = object_done
        self._anchors: dict[str, tuple[Any, int]] = {}
        # A value is charged no more than its compact JSON and the comma after it.
        self._size = 0
        self._ceiling = 0
        self._nodes = 0

    def documents(self) -> Iterator[Entry]:
        for event in self._events:
            self._anchors.clear()
            self._ceiling = self._size + _OBJECT_SIZE
            value = self._value(event, 1)
            self._finish_object(event[2])
            if value is not None:
                yield Entry(value, event[2])

    def _finish_object(self, line: int) -> None:
        self._object_done()
        self._nodes = 0
        if self._size > limits.MAX_FILE_BYTES:
            raise LimitError(line, f"with its aliases expanded, {limits.FILE_TOO_LARGE}")

    def _value(self, event: Event, depth: int, objects: bool = False) -> Any:
        token, value, line, anchor = event
        before = self._size
        if token is SCALAR or token is MERGE:
            self._size += len(value) + 3 if isinstance(value, str) else 2
        elif token is ALIAS:
            if anchor not in self._anchors:
                hint = "quote a value that starts with *"
                raise fault_at(line, "this alias has no complete anchor before it", hint)
            value, size = self._anchors[anchor]
            self._size += size
        elif depth > limits.MAX_DEPTH:
            raise LimitError(line, limits.TOO_DEEP)
        else:
            self._size += 2
            self._nodes += 1
            value = self._mapping(depth) if token is MAPPING else self._sequence(objects, depth)
        if self._size > self._ceiling:
            hint = "an alias counts as all that it stands for" if token is ALIAS else ""
            raise LimitError(line, limits.OBJECT_TOO_LARGE, hint)
        self._nodes += 1
        if self._nodes > limits.MAX_OBJECT_NODES:
            raise LimitError(line, limits.TOO_MANY_NODES)
        if anchor:
            self._anchors[anchor] = value, self._size - before
        return value

    def _sequence(self, objects: bool, depth: int) -> LinedList:
        result = LinedList()
        result.lines = []
        for event in self._events:
            if event[0] is END:
                break
            result.append(self._object(event) if objects else self._value(event, depth + 1))
            result.lines.append(event[2])
        return result

    def _object(self, event: Event) -> Any:
        """Build an item of a List. It has its own limits, unless it turns out to be no object."""
        before, ceiling = self._size, self._ceiling
        self._ceiling = before + _OBJECT_SIZE
        value = self._value(event, 2)
        self._ceiling = ceiling
        if isinstance(value, dict) and "metadata" in value:
            self._ceiling += self._size - before
            self._finish_object(event[2])
        elif self._size > ceiling:
            raise LimitError(event[2], limits.OBJECT_TOO_LARGE)
        return value

    def _mapping(self, depth: int) -> LinedDict:
        result = LinedDict()
        result.lines = {}
        written: set[str] = set()
        for event in self._events:
            token, _, line, _ = event
            if token is END:
                break
            if token is MERGE:
                _merge(result, self._value(next(self._events), depth + 1), line)
                continue
            key = _key(self._value(event, depth + 1), line)
            if key in written:
                self._duplicate(key, line, result.lines[key])
            written.add(key)
            result[key] = self._value(next(self._events), depth + 1, depth == 1 and key == "items")
            result.lines[key] = line
        return result

    def _duplicate(self, key: str, line: int, earlier: int) -> None:
        if len(self.faults) == limits.MAX_PROBLEMS:
            raise InvalidError([TOO_MANY])
        name = f"the key {show(key)}" if _HARMLESS_KEY.fullmatch(key) else "this key"
        hint = "is a --- missing?" if key == "apiVersion" else "is a dash or an indent missing?"
        self.faults.append(Problem(f"{name} is on line {earlier} already", hint=hint, line=line))


def _key(value: object, line: int) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return str(value).lower()
    hint = "is a template's {{ }} left unfilled?" if isinstance(value, dict) else "put it in quotes"
    raise fault_at(line, "a key must be a string", hint)


def _merge(target: LinedDict, value: object, line: int) -> None:
    # As in kubectl, a merge also replaces the keys that are written above it.
    for source in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(source, LinedDict):
            raise fault_at(line, "<< takes a mapping or a list of mappings")
        target.update(source)
        target.lines.update(source.lines)
