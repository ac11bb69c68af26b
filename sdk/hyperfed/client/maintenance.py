"""Helpers for the client's methods that remove a cluster and save a backup."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from hyperfed.errors import HyperfedError


class Leftover(NamedTuple):
    """A job that may remain in a cluster that was removed."""

    namespace: str
    name: str
    state: str
    """One of "unfinished", "finished" and "being removed"."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a private file that replaces `path` if the block succeeds, and is deleted if not."""
    try:
        descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise HyperfedError(f"can't write {path}: {error.strerror}") from None
