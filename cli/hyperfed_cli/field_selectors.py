"""Reads `--field-selector`. The command applies it to what the hub has sent."""

import re
from collections.abc import Callable, Sequence

import typer

from hyperfed.jsontypes import Json
from hyperfed_cli.jsonpath import Path
from hyperfed_cli.printers.values import as_text

OBJECT_FIELDS = ("metadata.name", "metadata.namespace", "status.phase")
_TERM = re.compile(r"\s*([\w.]+)\s*(==|=|!=)\s*(.*?)\s*")
_FLAG = "--field-selector"


def field_matcher(text: str, fields: Sequence[str] = OBJECT_FIELDS) -> Callable[[Json], bool]:
    """Only `fields` may be named, since a misspelt one would silently match nothing."""
    terms = []
    for part in text.split(",") if text else ():
        if not (term := _TERM.fullmatch(part)):
            raise typer.BadParameter("write FIELD=VALUE or FIELD!=VALUE", param_hint=_FLAG)
        if term[1] not in fields:
            message = f"can't select by {term[1]}; use {', '.join(fields)}"
            raise typer.BadParameter(message, param_hint=_FLAG)
        terms.append((Path(f".{term[1]}"), term[2] != "!=", term[3]))
    return lambda record: all(
        ("".join(map(as_text, path.find(record))) == value) == equal for path, equal, value in terms
    )
