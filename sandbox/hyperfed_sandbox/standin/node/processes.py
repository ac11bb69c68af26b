"""Starts a command under its supervisor, with pipes or a terminal."""

import asyncio
import os
import socket
import subprocess
import sys
import termios
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, Self

Streams = Literal["log", "pipes", "terminal"]
"""A `log` has no input, and it and a `terminal` merge stderr into stdout."""

_SUPERVISOR = (sys.executable, "-I", str(Path(__file__).with_name("supervisor.py")))
_CHUNK_BYTES = 1 << 16


class Pipe:
    """Our end of a pipe or a terminal. It has no buffer, so a slow side holds the other back."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._file = os.fdopen(descriptor, "rb", buffering=0)

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        loop = asyncio.get_running_loop()
        while True:
            await self._ready(loop.add_reader, loop.remove_reader)
            try:
                return os.read(self._file.fileno(), _CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:  # That is how a terminal ends.
                return b""

    async def write(self, data: bytes) -> None:
        """What nobody can read any more is dropped."""
        loop = asyncio.get_running_loop()
        while data:
            try:
                data = data[os.write(self._file.fileno(), data) :]
            except BlockingIOError:
                await self._ready(loop.add_writer, loop.remove_writer)
            except OSError:
                return

    def resize(self, columns: int, rows: int) -> None:
        termios.tcsetwinsize(self._file, (rows, columns))

    def close(self) -> None:
        self._file.close()

    async def _ready(
        self, add: Callable[[int, Callable[[], None]], None], remove: Callable[[int], object]
    ) -> None:
        ready, descriptor = asyncio.Event(), self._file.fileno()
        add(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            remove(descriptor)


class Process:
    """A command with all that it starts. Leaving its `with` block kills it."""

    def __init__(
        self, words: Sequence[str], env: Mapping[str, str], folder: Path, streams: Streams
    ) -> None:
        self.stdin: Pipe | None = None
        self.stderr: Pipe | None = None
        with ExitStack() as theirs, ExitStack() as ours:

            def keep(own: int, other: int) -> tuple[Pipe, int]:
                theirs.callback(os.close, other)
                ours.callback((pipe := Pipe(own)).close)
                return pipe, other

            self.stdout, stdout = keep(*(os.openpty() if streams == "terminal" else os.pipe()))
            stdin, stderr = subprocess.DEVNULL, stdout
            if streams == "terminal":
                self.stdin, stdin = self.stdout, stdout
            elif streams == "pipes":
                self.stdin, stdin = keep(*reversed(os.pipe()))
                self.stderr, stderr = keep(*os.pipe())
            self._control, control = socket.socketpair()
            theirs.enter_context(control)
            ours.enter_context(self._control)
            self._supervisor = subprocess.Popen(
                [*_SUPERVISOR, str(control.fileno()), *words],
                env=env,
                cwd=folder,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[control.fileno()],
                start_new_session=True,
            )
            ours.pop_all()
        self.pid = self._supervisor.pid
        self._control.setblocking(False)
        self._exit = asyncio.create_task(self._reap())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            pipe.close()

    @property
    def ended(self) -> bool:
        return self._exit.done()

    def terminate(self) -> None:
        with suppress(OSError):
            self._control.send(b"\n")

    def kill(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)

    async def _reap(self) -> int:
        # The supervisor never writes, so this ends as it exits.
        with self._control, suppress(OSError):
            await asyncio.get_running_loop().sock_recv(self._control, 1)
        code = await asyncio.to_thread(self._supervisor.wait)
        return code if code >= 0 else 128 - code
