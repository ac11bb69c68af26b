"""Defines what clients, the hub and agents share about sessions.

A session is a command in a job's pod, or one TCP connection to a port of that pod.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hyperfed.errors import InvalidError
from hyperfed.v1.session_pb2 import SessionAction

CHUNK_BYTES = 64 << 10
POD_WORDS = ("pod", "pods", "po")
"""They take the place of a job's kind if the name is a pod's."""
_COMMAND_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class JobPod:
    """A running container of a job. `kind` and `name` are the job's."""

    kind: str
    namespace: str
    name: str
    child: str
    cluster: str
    pod: str
    container: str
    several: bool = False
    """Other pods may have matched too."""


class ExecResult(NamedTuple):
    """An output is empty here if it went to a file."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class Terminal:
    """Gives one command a terminal. Any thread or signal handler may resize it."""

    def __init__(self, columns: int = 80, rows: int = 24) -> None:
        self.size = columns, rows
        self.on_resize: Callable[[], object] | None = None

    def resize(self, columns: int, rows: int) -> None:
        self.size = columns, rows
        if notify := self.on_resize:
            notify()


def check_port(port: int, *, lowest: int = 1) -> None:
    if not lowest <= port <= 65535:
        raise InvalidError(f"a port is a number from {lowest} to 65535, not {port}")


def check_action(action: SessionAction) -> None:
    if bool(action.command) == bool(action.port):
        raise InvalidError("a session needs either a command or a port")
    if action.port:
        check_port(action.port)
    elif action.ByteSize() > _COMMAND_BYTES:
        raise InvalidError(f"a command has at most {_COMMAND_BYTES >> 10} KiB")
    elif any("\0" in word for word in action.command):
        raise InvalidError("a command can't contain a NUL character")
