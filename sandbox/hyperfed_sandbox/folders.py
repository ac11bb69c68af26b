"""Locates a sandbox's folder, and locks and clears it before a new sandbox starts."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from hyperfed.errors import ConflictError, HyperfedError, InvalidError
from hyperfed_sandbox.parts import Parts

_MARK = ".hyperfed-sandbox"
_LOCK = ".lock"
_OURS = (
    *("config.yaml", "logs", "parts", "scratch"),
    *("hub", "etcd", "agents", "members", "members-etcd", "standin"),
)


def default_folder() -> Path:
    return platformdirs.user_state_path("hyperfed") / "sandbox"


def kubeconfig(folder: Path, cluster: str) -> Path:
    return folder / f"{cluster}.kubeconfig"


@contextmanager
def starting(folder: Path) -> Iterator[Parts]:
    """Clear `folder` for a new sandbox. If the block fails, end what it started."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = sorted(entry.name for entry in folder.iterdir())
        if entries and _MARK not in entries:
            raise InvalidError(
                f"{folder} is not a sandbox, and holds {entries[0]}; choose an empty folder"
            )
        (folder / _MARK).touch()
        held = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ConflictError(f"a sandbox is already starting in {folder}") from None
    except OSError as error:
        raise HyperfedError(f"can't use {folder} for a sandbox: {error.strerror}") from error
    with held:
        parts = Parts(folder)
        if parts.running():
            raise ConflictError(f"a sandbox is already running in {folder}; take it down first")
        _clear(folder)
        try:
            yield parts
        except BaseException:
            parts.kill(*parts.names())
            raise


def _clear(folder: Path) -> None:
    """Remove the last sandbox, but nothing that a user has put beside it since."""
    for member in folder.glob("members/*"):
        kubeconfig(folder, member.name).unlink(missing_ok=True)
    for name in _OURS:
        entry = folder / name
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
