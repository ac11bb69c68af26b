"""Reads files, folders and standard input into documents."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from hyperfed.errors import InvalidError, Problem
from hyperfed.manifests.parsing.json_events import JsonSyntaxError, json_events
from hyperfed.manifests.parsing.limits import FILE_TOO_LARGE, MAX_FILE_BYTES, MIB
from hyperfed.manifests.parsing.text import TextStream
from hyperfed.manifests.parsing.tree import Builder, Entry, Event, LimitError
from hyperfed.manifests.parsing.yaml_events import yaml_events

_STDIN = "-"
_SUFFIXES = (".yaml", ".yml", ".json")
# Characters that are hard to see, and come along when a manifest is pasted from a page or a chat.
_PASTED = {
    r"^\s*```": "remove the ``` lines around the manifest",
    r"^[ -]*\xa0|:\xa0": "replace the no-break spaces with ordinary ones",
    r"^\s*//": "// starts no comment here; YAML uses #",
}


class Contents(NamedTuple):
    """The documents that could be read, and the faults met on the way."""

    file: str
    entries: list[Entry]
    faults: list[Problem]


def read_path(path: str | os.PathLike[str]) -> Iterator[Contents]:
    """Read a file, or a folder's manifests in the order of their names, but not its subfolders."""
    name = os.fspath(path)
    try:
        folder = name not in ("", _STDIN) and Path(name).is_dir()
        files = sorted(filter(_is_manifest, Path(name).iterdir())) if folder else [path]
    except OSError as error:
        yield _unreadable(name, error)
        return
    if not files:
        message = f"the folder has no file that ends in {', '.join(_SUFFIXES)}"
        yield Contents(name, [], [Problem(message, file=name)])
    yield from map(read_file, files)


def _is_manifest(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read_file(path: str | os.PathLike[str]) -> Contents:
    name = os.fspath(path)
    shown = "<stdin>" if name == _STDIN else name
    try:
        with _open(name) as file:
            entries, faults = _parse(file)
    except OSError as error:
        return _unreadable(shown, error)
    except InvalidError as error:
        entries, faults = [], list(error.problems)
    return Contents(shown, entries, [replace(fault, file=shown) for fault in faults])


def read_text(text: str, source: str) -> Contents:
    """Read documents that are in no file. `source` stands for one in messages."""
    try:
        entries, faults = _parse(io.BytesIO(text.encode()))
    except InvalidError as error:
        entries, faults = [], list(error.problems)
    return Contents(source, entries, [replace(fault, file=source) for fault in faults])


def _unreadable(name: str, error: OSError) -> Contents:
    if "\n" in name or "://" in name:
        return Contents(
            "", [], [Problem("a source must be a path, not a URL or a manifest's text")]
        )
    return Contents(name, [], [Problem(f"can't be read: {error.strerror or error}", file=name)])


@contextmanager
def _open(name: str) -> Iterator[IO[bytes]]:
    """Open a seekable file, and check its size before any of it is parsed."""
    with nullcontext(sys.stdin.buffer) if name == _STDIN else Path(name).open("rb") as file:
        if name != _STDIN and Path(name).is_file():
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise InvalidError(FILE_TOO_LARGE)
            yield file
            return
        with SpooledTemporaryFile(max_size=4 * MIB) as spool:
            while chunk := file.read(MIB):
                spool.write(chunk)
                if spool.tell() > MAX_FILE_BYTES:
                    raise InvalidError(FILE_TOO_LARGE)
            yield spool


def _parse(file: IO[bytes]) -> tuple[list[Entry], list[Problem]]:
    if not TextStream(file).read().lstrip().startswith("{"):
        return _build(file, yaml_events)[:2]
    entries, faults, failure = _build(file, json_events)
    if isinstance(failure, JsonSyntaxError):
        # YAML may start with a brace too. If both fail, YAML must get well past JSON to win.
        yaml_entries, yaml_faults, yaml_failure = _build(file, yaml_events)
        if not yaml_failure or yaml_faults[-1].line > faults[-1].line + 1:
            return yaml_entries, yaml_faults
    return entries, faults


def _build(
    file: IO[bytes], parser: Callable[[TextStream], Iterator[Event]]
) -> tuple[list[Entry], list[Problem], InvalidError | None]:
    stream = TextStream(file)
    builder = Builder(parser(stream), stream.object_done)
    entries: list[Entry] = []
    try:
        entries.extend(builder.documents())
    except LimitError as error:
        return [], list(error.problems), error
    except InvalidError as error:
        # A stray scalar before a syntax error is a piece of that error, not a document.
        entries = [entry for entry in entries if not isinstance(entry.value, str)]
        return entries, [*builder.faults, *(_explain(p, file) for p in error.problems)], error
    return entries, builder.faults, None


def _explain(problem: Problem, file: IO[bytes]) -> Problem:
    """Add a hint if the line of a syntax error, or one just before it, has a common slip."""
    if problem.message.startswith("invalid "):
        with suppress(InvalidError):
            lines = TextStream(file).read().split("\n")[max(problem.line - 3, 0) : problem.line]
            for pattern, hint in _PASTED.items():
                if any(re.search(pattern, line) for line in lines):
                    return replace(problem, hint=hint)
    return problem
