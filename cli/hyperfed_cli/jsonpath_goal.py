"""Reads the condition of `wait --for=jsonpath=PATH[=VALUE]`, and tests objects against it."""

import re
from typing import TYPE_CHECKING

from hyperfed.errors import InvalidError, WaitFailedError
from hyperfed_cli.jsonpath import Path
from hyperfed_cli.printers.values import as_text

if TYPE_CHECKING:
    from hyperfed import Resource

# An equals sign in a filter belongs to the path.
_GOAL = re.compile(r"((?:\[[^\]]*\]|[^=\[])+)(?:=(.*))?", re.DOTALL)


class JsonPathGoal:
    """It is met when the path has the value or, without one, when the path finds anything."""

    def __init__(self, text: str) -> None:
        if not (parts := _GOAL.fullmatch(text)) or parts[2] == "":
            raise InvalidError("write jsonpath='{.status.phase}'=Running, or leave out =VALUE")
        self._text, self._value = parts[1].strip("'\""), parts[2] and parts[2].strip("'\"")
        self._path = Path.relaxed(self._text)

    def __str__(self) -> str:
        return self._text + (f"={self._value}" if self._value is not None else "")

    def __call__(self, item: "Resource") -> bool:
        found = self._path.find(item.to_dict())
        if self._value is None or not found:
            return bool(found)
        if found[1:] or isinstance(found[0], dict | list):
            raise InvalidError(f"{self._text} must find one plain value, to compare it")
        if as_text(found[0]).strip() == self._value.strip():
            return True
        if self._text.strip("{}.") == "status.phase" and found[0] in ("Completed", "Failed"):
            raise WaitFailedError(f"{item.type.key}/{item.name} ended {found[0]}")
        return False
