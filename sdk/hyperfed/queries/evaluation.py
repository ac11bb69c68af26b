"""Evaluates jq expressions. A plain path such as `.status.phase` doesn't need the worker."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from hyperfed.jsontypes import Json
from hyperfed.queries.process import RunawayError, Runner

__all__ = ["Answer", "NeedsJqError", "RunawayError", "evaluate", "syntax_faults"]

_NAME, _KEY = r"\.([A-Za-z_]\w*)", r'\["([-\w./]+)"\]'
_PLAIN = re.compile(rf"{_NAME}(?:{_NAME}|{_KEY})*", re.ASCII)
_STEP = re.compile(f"{_NAME}|{_KEY}", re.ASCII)
_runner = Runner()


class NeedsJqError(Exception):
    """The expression needs the worker, and the caller can't wait. Call again from a thread."""


class Answer(NamedTuple):
    values: Sequence[Any] = ()
    error: str = ""

    @property
    def first(self) -> Any:
        return self.values[0] if self.values else None


@lru_cache(maxsize=1024)
def _steps(expression: str) -> tuple[str, ...]:
    if not _PLAIN.fullmatch(expression):
        return ()
    return tuple(name or key for name, key in _STEP.findall(expression))


def _followed(expression: str, value: Any) -> Answer | None:
    """Follow a plain path. Return None if jq is needed, even if only to word the error."""
    steps = _steps(expression)
    for step in steps:
        if not isinstance(value, dict | None):
            return None
        value = value.get(step) if value else None
    return Answer([value]) if steps else None


def evaluate(expressions: Iterable[str], obj: Json, *, wait: bool = True) -> dict[str, Answer]:
    """Return each expression's results. Raises RunawayError, or NeedsJqError without `wait`."""
    known = {expression: _followed(expression, obj) for expression in expressions}
    answers = {expression: answer for expression, answer in known.items() if answer}
    if rest := [expression for expression in known if expression not in answers]:
        if not wait:
            raise NeedsJqError
        replies = _runner.ask(rest, orjson.dumps(obj).decode())
        answers.update(zip(rest, (Answer(**reply) for reply in replies), strict=True))
    return answers


def syntax_faults(expressions: Iterable[str]) -> dict[str, str]:
    """Return the compile errors. It may raise RunawayError, as jq folds constants to compile."""
    rest = [expression for expression in dict.fromkeys(expressions) if not _steps(expression)]
    replies = zip(rest, _runner.ask(rest, None) if rest else (), strict=True)
    return {
        expression: reply["error"].removeprefix("jq: error: ").rstrip(":")
        for expression, reply in replies
        if "error" in reply
    }
