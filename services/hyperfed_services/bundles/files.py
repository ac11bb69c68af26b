"""Keeps bundles' files in a folder, and defines what any other place for them must do."""

import os
import secrets
import shutil
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

from hyperfed.errors import ConfigError


class Files(Protocol):
    """Every method blocks. Each raises OSError, or UnavailableError for a server's failure."""

    def free_bytes(self) -> int:
        """The room on the disk that `create` writes to."""

    def create(self, name: str) -> IO[bytes]: ...

    def save(self, name: str, file: IO[bytes]) -> None:
        """Makes what was written to the file from `create` durable."""

    def read(self, name: str, offset: int, count: int) -> Generator[bytes]:
        """Yields `count` bytes at a time. Raises FileNotFoundError if there is no such file."""

    def size(self, name: str) -> int | None: ...

    def sizes(self) -> dict[str, int]:
        """The size of every file, by name."""

    def put(self, name: str, data: bytes) -> None:
        """Writes a small file, whose name may have slashes. A power cut may lose it."""

    def walk(self, folder: str) -> Iterator[tuple[str, int]]:
        """Yields the name and the size of each file below `folder`, which ends in a slash."""

    def delete(self, name: str) -> None:
        """It is no error if the file is gone."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"can't keep bundles in {path}: {error.strerror}") from None

    def free_bytes(self) -> int:
        self._path.mkdir(mode=0o700, exist_ok=True)
        return shutil.disk_usage(self._path).free

    def create(self, name: str) -> IO[bytes]:
        return (self._path / name).open("xb")

    def save(self, name: str, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self._path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, name: str, offset: int, count: int) -> Generator[bytes]:
        with (self._path / name).open("rb") as file:
            file.seek(offset)
            while data := file.read(count):
                yield data

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self._path / name).stat().st_size
        return None

    def sizes(self) -> dict[str, int]:
        with suppress(FileNotFoundError):
            found = ((file.name, self.size(file.name)) for file in self._path.iterdir())
            return {name: size for name, size in found if size is not None}
        return {}

    def put(self, name: str, data: bytes) -> None:
        partial = self._path / f"{name}.{secrets.token_hex(4)}.part"
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(self._path / name)

    def walk(self, folder: str) -> Iterator[tuple[str, int]]:
        with suppress(FileNotFoundError), os.scandir(self._path / folder) as found:
            for each in found:
                if each.is_dir():
                    yield from self.walk(f"{folder}{each.name}/")
                else:
                    with suppress(FileNotFoundError):
                        yield folder + each.name, each.stat().st_size

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):  # Unless it is empty now.
                (self._path / name).parent.rmdir()
