"""Copies files and folders to and from a pod, through `sh` and `tar` in its container.

Either side unpacks into a hidden folder, and moves the files into place once all have arrived.
"""

import os
import posixpath
import secrets
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from hyperfed.errors import HyperfedError, InvalidError
from hyperfed.sessions import CHUNK_BYTES, JobPod
from hyperfed.sessions.call import Session, SessionClient
from hyperfed.sessions.commands import running
from hyperfed.sessions.unpacking import UnsafeArchiveError, unpack

_STAGE = ".hyperfed-cp-"
_STDERR_BYTES = 1000

# Names are only ever arguments of these scripts. A folder is packed as ".", and a file by name.
_PACK = """\
export TAR_OPTIONS=--no-unquote
if [ -d "$1" ]; then cd -P "$1" && exec tar -cf - .
elif [ -f "$1" ]; then cd -P "${1%/*}/" && exec tar -chf - "./${1##*/}"
else echo "there is no such file or folder" >&2; exit 1; fi"""
_UNPACK = """\
set -e; to=$1
if [ -d "$to" ]; then to=$to/$2; fi
stage=${to%/*}/$3
mkdir "$stage"; trap 'rm -rf "$stage"' EXIT; trap 'exit 1' HUP INT PIPE TERM; printf .
(cd -P "$stage" && tar -xmof -); [ -e "$stage/whole" ]
move() {
  if [ -d "$1" ] && [ ! -h "$1" ] && [ -d "$2" ]; then
    for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
      if [ -e "$each" ] || [ -h "$each" ]; then move "$each" "$2/${each##*/}"; fi
    done
  elif [ -h "$2" ]; then rm -f "$2"; mv "$1" "$2"
  elif [ -e "$2" ] && [ ! -f "$2" ]; then echo "$2 is in the way" >&2; exit 1
  else mv -f "$1" "$2"; fi
}
move "$stage/item" "$to"; echo copied"""


class _Output:
    """Reads a command's standard output, and keeps the start of its standard error."""

    def __init__(self, session: Session) -> None:
        self._session, self._outputs = session, session.outputs()
        self._unread = self._stderr = b""

    def read(self, size: int) -> bytes:
        while not self._unread and (output := next(self._outputs, None)):
            self._unread = output.stdout
            self._stderr = (self._stderr + output.stderr)[:_STDERR_BYTES]
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def finish(self, action: str) -> bytes:
        """Reads to the end, and returns the last bytes. Raises unless the command succeeded."""
        last = b""
        while data := self.read(CHUNK_BYTES):
            last = (last + data)[-100:]
        if (code := self._session.exit_code) != 0:
            why = self._stderr.decode(errors="replace").strip() or f"it ended with code {code}"
            raise HyperfedError(f"can't {action}: {why}")
        return last


def _in_pod(path: str) -> str:
    """With a slash in it, no path passes for an option or is looked up in CDPATH."""
    if not path:
        raise InvalidError("the path in the pod is missing")
    return posixpath.join(".", path).rstrip("/") or "/."


def copy_to_pod(client: SessionClient, pod: JobPod, source: str, destination: str) -> list[str]:
    """Returns the names that were left out."""
    path, skipped = Path(source).resolve(), list[str]()
    if not (path.is_file() or path.is_dir()):
        raise InvalidError(f"there is no file or folder {source}")
    name, to = Path(source).name, _in_pod(destination)
    if name == ".." or posixpath.basename(source.rstrip("/")) in ("", "."):
        name = "."
    elif destination.endswith("/"):
        to += f"/{name}" * path.is_file()
    command = ["sh", "-c", _UNPACK, "cp", to, name, _STAGE + secrets.token_hex(4)]
    action = f"copy to {destination} in pod {pod.pod}"
    answered = threading.Event()

    def feed(session: Session) -> None:
        # If the script failed while input was on its way, its message could be lost.
        answered.wait()
        _pack(path, skipped, session)

    with running(client, pod, command, feed) as session:
        output = _Output(session)
        try:
            output.read(1)
        finally:
            answered.set()
        if not output.finish(action).endswith(b"copied\n"):
            raise HyperfedError(f"can't {action}: the connection broke")
    return skipped


def _pack(path: Path, skipped: list[str], session: Session) -> None:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.isdev():
            skipped.append(member.name.removeprefix("item/"))
            return None
        # The script must be able to move a folder's content, and to remove what is left.
        member.mode |= 0o700 * member.isdir()
        return member

    file, form = cast(IO[bytes], session), tarfile.GNU_FORMAT
    try:
        with tarfile.open(fileobj=file, mode="w|", bufsize=CHUNK_BYTES, format=form) as archive:
            archive.add(path, "item", filter=plain)
            archive.addfile(tarfile.TarInfo("whole"))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HyperfedError(
            f"can't read {error.filename or path}: {error.strerror or error}"
        ) from None


def copy_from_pod(client: SessionClient, pod: JobPod, source: str, destination: str) -> list[str]:
    """Returns the names that were left out."""
    if not destination:
        raise InvalidError("the local path is missing")
    to, remote = Path(destination).resolve(), _in_pod(source)
    action = f"copy {source} from pod {pod.pod}"
    try:
        with tempfile.TemporaryDirectory("", _STAGE, to if to.is_dir() else to.parent) as hidden:
            (stage := Path(hidden, "item")).mkdir()
            with running(client, pod, ["sh", "-c", _PACK, "cp", remote]) as session:
                is_folder, skipped = _receive(_Output(session), stage, action)
            if not is_folder:
                name = posixpath.basename(remote)
                stage /= name
                if name in (".", "..") or not stage.is_file():
                    raise HyperfedError(f"can't {action}: it sent something else")
                if destination.endswith("/") or to.is_dir():
                    to.mkdir(exist_ok=True)
                    to /= name
            for new, place in list(_moves(stage, to)):
                new.replace(place)
    except OSError as error:
        raise HyperfedError(f"can't write {destination}: {error.strerror}") from None
    return skipped


def _receive(output: _Output, stage: Path, action: str) -> tuple[bool, list[str]]:
    try:
        unpacked = unpack(output.read, stage)
    except UnsafeArchiveError as error:
        raise HyperfedError(f"can't {action}: {error}") from None
    except (tarfile.TarError, LookupError, ValueError) as error:
        output.finish(action)
        raise HyperfedError(f"can't {action}: its archive is damaged: {error}") from None
    output.finish(action)
    return unpacked


def _moves(new: Path, place: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that merge `new` into `place`. No link in the destination is followed."""
    if new.is_dir() and place.is_dir() and not place.is_symlink():
        for each in new.iterdir():
            yield from _moves(each, place / each.name)
    elif os.path.lexists(place) and (new.is_dir() or not place.is_file()):
        raise HyperfedError(f"{place} is in the way, so nothing was copied")
    else:
        yield new, place
