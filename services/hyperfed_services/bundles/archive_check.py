"""Checks, as an archive arrives, that any `tar` unpacks it into its folder and nowhere else.

GNU tar, busybox and Python's `tarfile` read odd archives differently, so no library's reading would
prove anything. This takes only a plain subset of GNU's format, on which they agree. Entries must
come depth first and sorted, each after its folder. That rules out a second entry for a path and an
entry below a link, and needs no memory of earlier entries.
"""

import re
import zlib
from tarfile import (
    BLOCKSIZE,
    DIRTYPE,
    GNU_MAGIC,
    GNUTYPE_LONGLINK,
    GNUTYPE_LONGNAME,
    REGTYPE,
    SYMTYPE,
)

from hyperfed.bundles.limits import (
    CHUNK_BYTES,
    MAX_CONTENT_BYTES,
    MAX_ENTRIES,
    MAX_PATH_BYTES,
    MIB,
)
from hyperfed.bundles.paths import shown, stays_inside
from hyperfed.errors import InvalidError

_NAME, _MODE, _SIZE, _CHECKSUM = slice(100), slice(100, 108), slice(124, 136), slice(148, 156)
_TYPE, _TARGET, _MAGIC, _PREFIX = slice(156, 157), slice(157, 257), slice(257, 265), 345
_OCTAL = re.compile(rb"([0-7]+)[ \0]+")
_LONG = (GNUTYPE_LONGNAME, GNUTYPE_LONGLINK)
_MOST_NAME_BYTES = 255
_MOST_TAR_BYTES = 2 * MAX_CONTENT_BYTES
"""With the headers, and the zeros at the end."""
_FORMAT = "it must be as `tar --format=gnu --sort=name -cz .` makes it"


def _refusal(fault: str) -> InvalidError:
    return InvalidError(f"the bundle is refused: {fault}")


def _fault_in(name: bytes, fault: str) -> InvalidError:
    return _refusal(f"{shown(name)[:300]} {fault}")


def _number(field: bytes) -> int:
    if not (match := _OCTAL.fullmatch(field)):
        raise _refusal(f"a header has a faulty number; {_FORMAT}")
    return int(match[1], 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


class ArchiveCheck:
    """Its methods raise InvalidError at the first fault."""

    def __init__(self) -> None:
        self._gzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self._tar_bytes = self._content_bytes = self._entries = 0
        self._skip, self._buffer, self._ended = 0, b"", False
        self._awaited: tuple[bytes, int] | None = None
        """The type and the size of the long name that comes next."""
        self._long: dict[bytes, bytes] = {}
        self._last: list[bytes] = []
        self._open_folders = 0
        """How many of the names in `_last` are folders."""

    def feed(self, data: bytes) -> None:
        try:
            while piece := self._gzip.decompress(data, CHUNK_BYTES):
                self._take(piece)
                data = self._gzip.unconsumed_tail
        except zlib.error:
            raise _refusal("it is not in gzip's format, or is damaged") from None
        if self._gzip.unused_data:
            raise _refusal("more data follows its gzip stream")

    def finish(self) -> None:
        if not (self._gzip.eof and self._ended):
            raise _refusal("its archive is cut short")

    def _take(self, piece: bytes) -> None:
        self._tar_bytes += len(piece)
        if self._tar_bytes > _MOST_TAR_BYTES:
            raise _refusal(f"its archive unpacks to more than {_MOST_TAR_BYTES // MIB} MiB")
        data, at = self._buffer + piece, self._skip
        while not self._ended:
            wanted = _padded(self._awaited[1]) if self._awaited else BLOCKSIZE
            if at + wanted > len(data):
                self._buffer, self._skip = data[at:], max(at - len(data), 0)
                return
            at += wanted + self._read(data[at : at + wanted])
        # busybox reads on after one empty block.
        if data.count(0, at) != len(data) - at:
            raise _refusal("more data follows the end of its archive")
        self._buffer, self._skip = b"", 0

    def _read(self, block: bytes) -> int:
        """Takes a header or a long name. Returns how many bytes of content follow."""
        if self._awaited:
            (kind, size), self._awaited = self._awaited, None
            self._long[kind] = _text(block)
            if len(self._long[kind]) != size - 1:
                raise _refusal(f"a long name has the wrong length; {_FORMAT}")
            return 0
        if block == bytes(BLOCKSIZE) and not self._long:
            self._ended = True
            return 0
        checksum = sum(block) - sum(block[_CHECKSUM]) + sum(b" " * 8)
        # busybox would put a prefix before the name, and take an empty name for the end.
        plain = block[_MAGIC] == GNU_MAGIC and block[0] and not block[_PREFIX]
        if not plain or _number(block[_CHECKSUM]) != checksum:
            raise _refusal(f"a header is damaged or of another format; {_FORMAT}")
        kind, size = block[_TYPE], _number(block[_SIZE])
        if kind in _LONG:
            if kind in self._long or not 1 < size <= MAX_PATH_BYTES + 1:
                raise _refusal(f"a long name is repeated, or over {MAX_PATH_BYTES} bytes")
            self._awaited = kind, size
            return 0
        name = self._long.pop(GNUTYPE_LONGNAME, _text(block[_NAME]))
        target = self._long.pop(GNUTYPE_LONGLINK, _text(block[_TARGET]))
        if _number(block[_MODE]) & ~0o777:
            raise _fault_in(name, "has a setuid, setgid or sticky bit")
        self._count(size)
        self._check_entry(name, kind, size, target)
        return _padded(size)

    def _count(self, size: int) -> None:
        self._entries, self._content_bytes = self._entries + 1, self._content_bytes + size
        if self._entries > MAX_ENTRIES:
            raise _refusal(f"it has more than {MAX_ENTRIES:,} files and folders")
        if self._content_bytes > MAX_CONTENT_BYTES:
            raise _refusal(f"its files hold more than {MAX_CONTENT_BYTES // MIB} MiB")

    def _check_entry(self, name: bytes, kind: bytes, size: int, target: bytes) -> None:
        # busybox takes a file with a target for a hard link.
        if kind not in (REGTYPE, DIRTYPE, SYMTYPE) or (target and kind != SYMTYPE):
            raise _fault_in(name, "is not a plain file, a folder or a symbolic link")
        if size and kind != REGTYPE:
            raise _fault_in(name, "is no file, and yet has content")
        if (name, kind, self._entries) == (b"./", DIRTYPE, 1):
            return
        path = name.removeprefix(b"./")
        parts = (path.removesuffix(b"/") if kind == DIRTYPE else path).split(b"/")
        if not {b"", b".", b".."}.isdisjoint(parts) or len(parts[-1]) > _MOST_NAME_BYTES:
            raise _fault_in(name, "is not a plain path inside the folder")
        depth = len(parts) - 1
        if depth > self._open_folders or parts[:-1] != self._last[:depth]:
            raise _fault_in(name, f"is below a link, or doesn't follow its folder; {_FORMAT}")
        if parts <= self._last:
            raise _fault_in(name, f"is repeated or out of order; {_FORMAT}")
        if kind == SYMTYPE and not stays_inside(target, depth):
            raise _fault_in(name, "is a link that may lead out of the folder")
        self._last, self._open_folders = parts, depth + (kind == DIRTYPE)


def _padded(size: int) -> int:
    return size + -size % BLOCKSIZE
