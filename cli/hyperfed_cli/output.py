"""Prints safely to a terminal. Results go to standard output, and all else to standard error."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TextIO, cast

from hyperfed.errors import ManifestWarning

if TYPE_CHECKING:
    from rich.console import Console

# Text from manifests and members must not be able to steer the terminal, or to reorder a line.
CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def sanitised(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text)


def one_line(text: object) -> str:
    """Collapse whitespace, so that a value can't pass for a further row or message."""
    return sanitised(" ".join(str(text).split()))


class _Guarded:
    """A stream that replaces control characters."""

    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        return self.unguarded.write(sanitised(text))

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Sanitise both streams, also for what libraries print: usage errors, warnings and logs."""
    out, err = (cast(TextIO, stream and _Guarded(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield


def live_console() -> "Console":
    """Return a console for live displays. It isn't sanitised, so give it `one_line` text."""
    from rich.console import Console

    stream = getattr(sys.stderr, "unguarded", sys.stderr)
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    # One character that the terminal lacks must not cost the reader all the rest.
    encoding = getattr(stream, "encoding", None) or "utf-8"
    shown = text.encode(encoding, "backslashreplace").decode(encoding)
    print(shown, end=end, file=stream, flush=True)


def say(text: str, end: str = "\n") -> None:
    _print(sanitised(text), sys.stdout, end)


def say_verbatim(text: str) -> None:
    """Print data that a program may read. Only for a terminal is it sanitised."""
    stream = getattr(sys.stdout, "unguarded", sys.stdout)
    _print(sanitised(text) if stream and stream.isatty() else text, stream, "")


def complain(text: str) -> None:
    """Print to standard error. Later lines are indented, so none passes for its own message."""
    _print(sanitised(re.sub(r"(?<=.)\n+", "\n  ", text)), sys.stderr)


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print the hub's warnings about manifests, which the SDK issues as Python's."""
    with warnings.catch_warnings(record=True, action="always", category=ManifestWarning) as issued:
        yield
    for warning in issued or ():
        complain(f"warning: {warning.message}")


def plain_output() -> bool:
    """Whether lines must be drawn in ASCII."""
    return not (sys.stdout.encoding or "").lower().startswith("utf")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def aligned(cells: Sequence[Sequence[str]], indent: str = "") -> str:
    """Align cells by their width on a terminal. Spaces within cells are kept."""
    rows = [[sanitised(re.sub(r"[\t\n]", " ", cell)) for cell in row] for row in cells]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, width: int) -> str:
        return cell + " " * (width - _width(cell))

    return "\n".join(indent + "   ".join(map(padded, row, widths)).rstrip() for row in rows)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    return aligned([list(map(one_line, row)) for row in rows], indent)


def duration(seconds: float) -> str:
    for unit, length in _UNITS:
        if seconds >= 2 * length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(int(seconds), 0)}s"


def age(time: datetime | None) -> str:
    return duration((datetime.now(UTC) - time).total_seconds()) if time else "-"


def dump(data: object, form: str) -> None:
    if form == "json":
        import json

        print(json.dumps(data, indent=2), flush=True)
    else:
        from hyperfed_cli.printers.yaml_out import to_yaml

        print(to_yaml(data), end="", flush=True)
