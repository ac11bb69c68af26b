"""Parses YAML into events, and gives scalars the types that kubectl gives them."""

import base64
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import yaml

from hyperfed.errors import InvalidError
from hyperfed.manifests.parsing.limits import TOO_DEEP
from hyperfed.manifests.parsing.plain import number
from hyperfed.manifests.parsing.text import TextStream
from hyperfed.manifests.parsing.tree import (
    ALIAS,
    END,
    MAPPING,
    MERGE,
    SCALAR,
    SEQUENCE,
    Event,
    LimitError,
    fault_at,
)

_WORDS: dict[str, bool | float | None] = {
    sign + spelling: value
    for signs, words, value in (
        ([""], ("y", "yes", "on", "true"), True),
        ([""], ("n", "no", "off", "false"), False),
        ([""], ("", "~", "null"), None),
        ([".", "+.", "-."], ("inf",), float("inf")),
        (["."], ("nan", "NaN"), float("nan")),
    )
    for sign in signs
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400
_TAG = "tag:yaml.org,2002:"
_TAGGED: dict[str, tuple[type, ...]] = {
    f"{_TAG}int": (int,),
    f"{_TAG}float": (int, float),
    f"{_TAG}bool": (bool,),
    f"{_TAG}null": (type(None),),
}
_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote a value that starts with @",
    "tab character": "indent with spaces, not tabs",
    "mapping values are not": "is this indented too much, or does a value with ': ' lack quotes?",
    "expected key": "is this indented too little or too much, or is there text after a value?",
    "expected '-'": "is this indented too little or too much?",
    "expected ':'": "is a colon missing, or the space after it?",
    "unknown escape": "use single quotes around a value with backslashes",
}
_STRUCTURE = {
    yaml.MappingStartEvent: MAPPING,
    yaml.SequenceStartEvent: SEQUENCE,
    yaml.MappingEndEvent: END,
    yaml.SequenceEndEvent: END,
    yaml.AliasEvent: ALIAS,
}
# libyaml is many times faster, but a build of PyYAML may lack it.
_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@lru_cache(maxsize=1024)
def _numeric(text: str) -> int | float | str:
    digits = text if text.startswith("._") else text.replace("_", "")
    if match := _INTEGER.fullmatch(digits):
        whole = int(digits, 8 if match[1] else 0)
        if -(2**63) <= whole < 2**64:
            return number(whole)
    if _FLOAT.fullmatch(digits) and abs(float(digits)) < 1e308:
        return number(float(digits))
    return text


def resolve(text: str) -> object:
    """Return the value of an unquoted scalar. Dates and times such as 1:30 stay strings."""
    if text in _WORDS:
        return _WORDS[text]
    return _numeric(text) if text[0] in "0123456789+-." and len(text) < _LONGEST_NUMBER else text


def _tagged(tag: str, text: str, line: int) -> object:
    if tag == f"{_TAG}binary":
        try:
            return base64.b64decode("".join(text.split()), validate=True).decode(errors="replace")
        except ValueError:
            raise fault_at(line, "a !!binary value must be base64") from None
    if tag not in _TAGGED:
        return text
    value = resolve(text)
    if type(value) not in _TAGGED[tag]:
        raise fault_at(line, f"the value is no !!{tag.removeprefix(_TAG)}")
    return value


def yaml_events(stream: TextStream) -> Iterator[Event]:
    """Yield the parser's events. Its own tree builder isn't used, as it recurses without limit."""
    try:
        for event in iter(_Parser(stream).get_event, None):
            kind, line = type(event), event.start_mark.line + 1
            if kind is yaml.ScalarEvent:
                if event.tag:
                    yield SCALAR, _tagged(event.tag, event.value, line), line, event.anchor
                elif event.style:
                    yield SCALAR, event.value, line, event.anchor
                else:
                    token = MERGE if event.value == "<<" else SCALAR
                    yield token, resolve(event.value), line, event.anchor
            elif token_of_kind := _STRUCTURE.get(kind):
                yield token_of_kind, None, line, getattr(event, "anchor", None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error) from None
    except yaml.YAMLError:
        raise fault_at(0, "the file is not YAML or JSON text") from None


def _syntax_fault(error: yaml.MarkedYAMLError) -> InvalidError:
    problem = error.problem or ""
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    if "nesting depth" in problem:
        return LimitError(line, TOO_DEEP)
    start = error.context_mark.line + 1 if error.context_mark else line
    if "expected ':'" in problem:
        line = start
    elif start != line:
        problem += f" {error.context} from line {start}"
    hint = next((hint for words, hint in _HINTS.items() if words in problem), "")
    return fault_at(line, f"invalid YAML: {problem}", hint)
