"""Writes and reads a bundle's file, which is its archive in frames that are encrypted one by one.

Each frame is AES-256-GCM under the file's own key, with the frame's number as nonce. So a download
can begin anywhere, and never sends a byte that was altered. Everything here blocks.
"""

import hashlib
from collections.abc import Generator
from contextlib import closing, suppress
from typing import IO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hyperfed.errors import InvalidError
from hyperfed_services.bundles.archive_check import ArchiveCheck
from hyperfed_services.bundles.files import Files
from hyperfed_services.bundles.records import Record

_FRAME_BYTES, _TAG_BYTES = 256 << 10, 16
"""These are the stored format."""


class MissingError(Exception):
    """A file isn't there, or not all of it, as while it is being copied back."""


class DamagedError(Exception):
    """A file was altered."""


def file_size(record: Record) -> int:
    return record.size + -(-record.size // _FRAME_BYTES) * _TAG_BYTES


def _nonce(frame: int) -> bytes:
    return frame.to_bytes(12)


class Writer:
    """Checks an archive while it writes it. Raises InvalidError at a fault."""

    def __init__(self, files: Files, record: Record, digest: str) -> None:
        self._files, self._name, self._digest = files, record.file, digest
        self._cipher = AESGCM(bytes.fromhex(record.secret))
        self._check, self._hash = ArchiveCheck(), hashlib.sha256()
        self._pending, self._frames = b"", 0
        self._file: IO[bytes] | None = None

    def write(self, chunk: bytes) -> None:
        self._check.feed(chunk)
        self._hash.update(chunk)
        self._pending += chunk
        while len(self._pending) >= _FRAME_BYTES:
            self._write_frame()

    def _write_frame(self) -> None:
        frame, self._pending = self._pending[:_FRAME_BYTES], self._pending[_FRAME_BYTES:]
        self._file = self._file or self._files.create(self._name)
        self._file.write(self._cipher.encrypt(_nonce(self._frames), frame, None))
        self._frames += 1

    def finish(self) -> None:
        if (found := f"sha256:{self._hash.hexdigest()}") != self._digest:
            raise InvalidError(f"what arrived has the hash {found}, and not {self._digest}")
        self._check.finish()
        if self._pending:
            self._write_frame()
        assert self._file, "an archive that passed the check isn't empty"
        self._files.save(self._name, self._file)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # A full disk has been reported already.
                self._file.close()


def read(files: Files, record: Record, offset: int) -> Generator[bytes]:
    """Yields the archive from an offset before its end."""
    cipher, sealed_bytes = AESGCM(bytes.fromhex(record.secret)), _FRAME_BYTES + _TAG_BYTES
    first, skipped = divmod(offset, _FRAME_BYTES)
    try:
        with closing(files.read(record.file, first * sealed_bytes, sealed_bytes)) as frames:
            for start in range(first * _FRAME_BYTES, record.size, _FRAME_BYTES):
                frame = next(frames, b"")
                if len(frame) < min(record.size - start, _FRAME_BYTES) + _TAG_BYTES:
                    raise MissingError
                yield cipher.decrypt(_nonce(start // _FRAME_BYTES), frame, None)[skipped:]
                skipped = 0
    except FileNotFoundError:
        raise MissingError from None
    except InvalidTag:
        raise DamagedError from None
