"""Unpacks an archive that a pod sends, and which may be anything.

It makes only files and folders, so no path can lead out. `tarfile`'s own extraction isn't used:
early Python 3.11 has no filter, and links have got past that of later ones.
"""

import os
import shutil
import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, cast

from hyperfed.sessions import CHUNK_BYTES

_HEADER_BYTES = 2 * CHUNK_BYTES
_DEEPEST = 200


class UnsafeArchiveError(Exception):
    pass


class _Source:
    """It is read only up to `limit`, since `tarfile` would hold a header of any size in memory."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._position, self.limit = read, 0, _HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self._position > self.limit:
            raise UnsafeArchiveError("a header is too long")
        self._position += len(data := self._read(size))
        return data


def unpack(read: Callable[[int], bytes], folder: Path) -> tuple[bool, list[str]]:
    """Returns whether the archive is of a folder, and the names that were left out."""
    is_folder, skipped, source = False, [], _Source(read)
    with tarfile.open(fileobj=cast(IO[bytes], source), mode="r|", bufsize=CHUNK_BYTES) as archive:
        while member := archive.next():
            source.limit = archive.offset + _HEADER_BYTES
            is_folder |= member.name == "."
            path = _inside(folder, member.name)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.isfile():
                _write(archive, member, _vacated(path))
            elif member.islnk() and (original := _inside(folder, member.linkname)).is_file():
                if original != path:
                    _link(original, _vacated(path))
            else:
                skipped.append(member.name.removeprefix("./"))
    return is_folder, skipped


def _inside(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise UnsafeArchiveError(f"{name[:200]!r} is outside the destination")
    if len(path.parts) > _DEEPEST:
        raise UnsafeArchiveError(f"a path is more than {_DEEPEST} folders deep")
    return folder / path


def _vacated(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    with path.open("xb") as file:
        shutil.copyfileobj(cast(IO[bytes], archive.extractfile(member)), file)
    # Some file systems have no modes.
    with suppress(OSError, OverflowError):
        path.chmod(member.mode & 0o755 | 0o600)
        os.utime(path, (member.mtime, member.mtime))


def _link(original: Path, path: Path) -> None:
    try:
        path.hardlink_to(original)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(original, path)
