"""The backup file: a header, a line for each key, and the SHA-256 of those lines. All are JSON."""

import base64
import hashlib
from collections.abc import Iterable

import orjson

from hyperfed.errors import InvalidError
from hyperfed_services.store import format as fmt

VERSION = 1
SECTIONS = (
    *(fmt.TEMPLATES, fmt.OBJECTS, fmt.PLACEMENTS),
    *(fmt.STATUSES, fmt.SUMMARIES, fmt.CREDENTIALS, fmt.TOKENS),
    *(fmt.FLOWS, fmt.STEPS, fmt.FAILURES, fmt.RETIRED, fmt.REFUSALS),
)
"""Join tokens and guards mean nothing later."""


class Packer:
    """Makes the file's lines, which must be written in the order that they were made."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def _line(self, data: object) -> bytes:
        line = orjson.dumps(data) + b"\n"
        self._digest.update(line)
        return line

    def header(self, revision: int, now: float) -> bytes:
        versions = {"hyperfedBackup": VERSION, "storeFormat": fmt.FORMAT}
        return self._line(versions | {"revision": revision, "created": now})

    def record(self, key: str, value: bytes) -> bytes:
        return self._line([key, base64.b64encode(value).decode()])

    def trailer(self) -> bytes:
        return self._line({"sha256": self._digest.hexdigest()})


def section_of(key: str) -> str:
    return key.removeprefix(fmt.PREFIX).partition("/")[0]


def unpack(lines: Iterable[bytes]) -> dict[str, bytes]:
    """Every key with its value. Raises InvalidError unless the file is whole and understood."""
    rest = iter(lines)
    first = next(rest, b"")
    _check_header(first)
    digest, records = hashlib.sha256(first), dict[str, bytes]()
    try:
        for line in rest:
            data = orjson.loads(line)
            if data == {"sha256": digest.hexdigest()} and next(rest, None) is None:
                return records
            digest.update(line)
            key, value = data
            if not (key.startswith(fmt.PREFIX) and section_of(key) in SECTIONS):
                break
            records[key] = base64.b64decode(value, validate=True)
    except (ValueError, TypeError, AttributeError):
        pass
    raise InvalidError("the backup is damaged or cut short; nothing was changed")


def _check_header(line: bytes) -> None:
    try:
        header = orjson.loads(line)
        newer = header["hyperfedBackup"] > VERSION or header["storeFormat"] > fmt.FORMAT
    except (ValueError, TypeError, KeyError):
        raise InvalidError("this file is not a hyperfed backup; nothing was changed") from None
    if newer:
        raise InvalidError("a newer hyperfed wrote this backup; restore it with that one")
