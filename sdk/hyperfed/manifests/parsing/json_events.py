"""Parses a stream of JSON values into events.

A YAML parser refuses some JSON (surrogate escapes, values in a row), and JSON libraries give
neither lines nor a way to stop at a limit.
"""

import re
from collections.abc import Iterator

import orjson

from hyperfed.errors import InvalidError, Problem
from hyperfed.manifests.parsing.text import TextStream
from hyperfed.manifests.parsing.tree import END, MAPPING, SCALAR, SEQUENCE, Event

# A string that the buffer cuts off matches to its end, and is read again with more text.
_TOKEN = re.compile(
    r'([ \t\n]*+)([,:]?)([ \t\n]*+)([][{},:]|"(?:[^"\\]++|\\.?)*+"?|[^][{},:" \t\n]*+)', re.DOTALL
)
_OPENERS = {"{": (MAPPING, "}"), "[": (SEQUENCE, "]")}


class JsonSyntaxError(InvalidError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__([Problem(f"invalid JSON: {message}", line=line)])


def _tokens(stream: TextStream) -> Iterator[tuple[str, str, int]]:
    """Yield each token with the comma or colon before it, and its line."""
    text, line = "", 1
    while True:
        more = stream.read(len(text))
        text += more
        for match in _TOKEN.finditer(text):
            if more and match.end() == len(text):
                text = text[match.start() :]
                break
            before, separator, after, token = match.groups()
            if before or after:
                line += before.count("\n") + after.count("\n")
            if not token and not separator:
                return
            yield separator, token, line


def json_events(stream: TextStream) -> Iterator[Event]:
    outer: list[tuple[str, int]] = []
    closer, count, line = "", 0, 1
    for separator, token, line in _tokens(stream):
        after_key = closer == "}" and count % 2 == 1
        if closer and token == closer and not separator and not after_key:
            closer, count = outer.pop()
            yield END, None, line, None
            continue
        if token == closer and separator == ",":
            raise JsonSyntaxError(line, f"there is a comma too many before {closer!r}")
        expected = ":" if after_key else "," if closer and count else ""
        if separator != expected:
            message = f"expected {expected!r}" if expected else f"unexpected {separator!r}"
            raise JsonSyntaxError(line, message)
        if closer == "}" and not after_key and not token.startswith('"'):
            raise JsonSyntaxError(line, "expected a key in double quotes")
        count += 1
        if token in _OPENERS:
            outer.append((closer, count))
            (opened, closer), count = _OPENERS[token], 0
            yield opened, None, line, None
        else:
            try:
                value = orjson.loads(token)
            except orjson.JSONDecodeError:
                message = "expected a string in double quotes, a finite number, a boolean or null"
                raise JsonSyntaxError(line, message) from None
            yield SCALAR, value, line, None
    if closer:
        raise JsonSyntaxError(line, f"the text ends before its {closer!r}")
