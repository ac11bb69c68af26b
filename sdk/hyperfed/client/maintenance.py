"""What the calls that remove a cluster and save a backup need."""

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
    """A private file that takes the place of `path` if the block ends well, and else goes."""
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
