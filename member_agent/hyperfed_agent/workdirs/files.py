"""Keeps the files of the agent's bundle cache.

A file's name doesn't say whether it is whole. Its hash does, which also catches what a crash left.
"""

import asyncio
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hyperfed_agent.core.workdirs.work import Bundle

_NAME = re.compile(r"([-a-z0-9]+)\.([0-9a-f]{64})\.tar\.gz")


class BundleFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, bundle: Bundle) -> Path:
        return self._folder / f"{bundle.namespace}.{bundle.digest.removeprefix('sha256:')}.tar.gz"

    def sizes(self) -> dict[Bundle, int]:
        names = (_NAME.fullmatch(path.name) for path in self._folder.glob("*.tar.gz"))
        bundles = (Bundle(name[1], f"sha256:{name[2]}") for name in names if name)
        return {bundle: self.size(bundle) for bundle in bundles}

    def size(self, bundle: Bundle) -> int:
        with suppress(OSError):
            return self.path(bundle).stat().st_size
        return 0

    def appending(self, bundle: Bundle) -> BinaryIO:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        return os.fdopen(os.open(self.path(bundle), flags, 0o600), "ab")

    async def is_whole(self, bundle: Bundle) -> bool:
        def digest() -> str:
            with self.path(bundle).open("rb") as file:
                return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

        return bool(self.size(bundle)) and await asyncio.to_thread(digest) == bundle.digest

    def remove(self, bundle: Bundle) -> None:
        with suppress(OSError):
            # The name goes at once. Freeing the blocks takes longer, and waits for the close.
            descriptor = os.open(self.path(bundle), os.O_RDONLY)
            try:
                self.path(bundle).unlink()
            finally:
                asyncio.get_running_loop().run_in_executor(None, os.close, descriptor)
