"""Parses an unfinished command line, to find out what is expected at the cursor."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

import typer
from typer.core import TyperArgument, TyperGroup, TyperOption

_CURSOR = "\0"


@dataclass
class Position:
    context: typer.Context
    command: Any
    """Typer has no public type for both a group and a command."""
    typed: str
    """The word at the cursor, after any `--option=`, which is the `lead`."""
    lead: str = ""
    path: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)
    """The values of the options so far, by their parameter's name."""
    option: TyperOption | None = None
    """The option whose value is being typed."""

    @property
    def options(self) -> dict[str, TyperOption]:
        found = (p for p in self.command.get_params(self.context) if isinstance(p, TyperOption))
        return {flag: p for p in found for flag in (*p.opts, *p.secondary_opts)}

    @property
    def argument(self) -> TyperArgument | None:
        expected = [p for p in self.command.params if isinstance(p, TyperArgument)]
        if len(self.arguments) < len(expected):
            return expected[len(self.arguments)]
        return expected[-1] if expected and expected[-1].nargs == -1 else None


def _words(line: str) -> list[str]:
    """Return the words after the program's name. The last is at the cursor, and may be empty."""
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            *done, last = shlex.split(line + _CURSOR + closing)
            _, *after = [*dropwhile(lambda word: "=" in word, done)] or [""]
            return [*after, last.removesuffix(_CURSOR)]
    return [""]


def _flag_and_value(word: str) -> tuple[str, str | None]:
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return flag, value if equals else None
    return word[:2], word[2:] or None


def position(context: typer.Context, line: str) -> Position | None:
    """Return the position at the end of the line, or None after an unknown command."""
    *words, typed = _words(line)
    at = Position(context, context.find_root().command, typed)
    for word in words:
        if at.option:
            at.values[at.option.name or ""], at.option = word, None
        elif word.startswith("-"):
            flag, value = _flag_and_value(word)
            if (option := at.options.get(flag)) and not option.is_flag:
                at.values[option.name or ""] = value or ""
                at.option = option if value is None else None
        elif isinstance(at.command, TyperGroup):
            at.command = at.command.get_command(context, word)
            if at.command is None:
                return None
            at.path.append(word)
        else:
            at.arguments.append(word)
    flag, equals, value = typed.partition("=")
    if not at.option and equals and flag in at.options:
        at.option, at.lead, at.typed = at.options[flag], flag + equals, value
    return at
