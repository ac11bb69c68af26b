"""Gives a pod a folder for its temporary files and its emptyDir volumes."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.node.environment import expand


class PodFolder:
    """Its name comes from the pod's UID, so a restarted stand-in finds the volumes again."""

    def __init__(self, pod: Json) -> None:
        # The name is short, since a Unix socket's path in it may have only 107 bytes.
        self._root = Path(tempfile.gettempdir(), f"pod-{pod['metadata']['uid'][-12:]}")
        self._empty_dirs = {v["name"] for v in pod["spec"].get("volumes", ()) if "emptyDir" in v}
        self.tmp = self._root / "tmp"

    def working_folder(self, container: Json, env: Mapping[str, str]) -> Path:
        """Create the folder in which the container starts."""
        self.tmp.mkdir(parents=True, exist_ok=True)
        if not container.get("workingDir"):
            return self.tmp
        wanted = _absolute(container["workingDir"])
        mounts = {_absolute(m["mountPath"]): m for m in container.get("volumeMounts", ())}
        point = next((path for path in (wanted, *wanted.parents) if path in mounts), None)
        if point is None or (mount := mounts[point])["name"] not in self._empty_dirs:
            return Path(wanted) if Path(wanted).is_dir() else self.tmp
        part = _absolute(mount.get("subPath") or expand(mount.get("subPathExpr", ""), env))
        folder = Path(
            self._root, "volumes", mount["name"], part.relative_to("/"), wanted.relative_to(point)
        )
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def remove(self) -> None:
        # Without root, nothing can be removed from a read-only folder.
        for parent, names, _ in os.walk(self._root):
            for folder in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
        shutil.rmtree(self._root, ignore_errors=True)


def _absolute(path: str) -> PurePosixPath:
    return PurePosixPath(os.path.normpath("/" + path.lstrip("/")))
