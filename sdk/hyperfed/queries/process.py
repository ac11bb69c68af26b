"""Manages the one worker process, and replaces it when an expression has killed it."""

import atexit
import json
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.queries import worker

_SILENCE = 30
"""Seconds to wait for an answer. The worker limits its own CPU time, so this is a last resort."""


class RunawayError(HyperfedError):
    """An expression broke a limit."""

    def __init__(self, expression: str, message: str) -> None:
        super().__init__(message)
        self.expression = expression


class _Worker:
    def __init__(self) -> None:
        library = find_spec("jq")
        if not library or not library.origin:
            raise UnavailableError("the Python package jq is not installed")
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", worker.__file__, Path(library.origin).parent],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={},
                cwd="/",
                start_new_session=True,
            )
        self.socket.settimeout(_SILENCE)
        self.lines = self.socket.makefile("rb")

    def ask(self, expressions: Sequence[str], text: str | None) -> list[Json]:
        self.socket.sendall(json.dumps([expressions, text]).encode() + b"\n")
        answers = []
        for expression in expressions:
            line = self.lines.readline()
            if not line.endswith(b"\n"):
                raise self._failure(expression)
            answers.append(json.loads(line))
        return answers

    def _failure(self, expression: str) -> HyperfedError:
        code = self.process.wait()
        if code == -signal.SIGPROF:
            return RunawayError(expression, f"runs for more than {worker.CPU_SECONDS} s")
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            return UnavailableError("the process that runs jq was killed")
        message = f"needs more than {worker.MEMORY_MIB} MiB of memory, or crashes jq"
        return RunawayError(expression, message)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.lines.close()
        self.socket.close()


class Runner:
    """Sends requests to the worker, one thread at a time. The process starts on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        atexit.register(self._drop)

    def ask(self, expressions: Sequence[str], text: str | None) -> list[Json]:
        """Run the expressions on `text`. Without it, they are only compiled."""
        with self._lock:
            if self._worker and self._worker.process.poll() is not None:
                self._drop()
            try:
                self._worker = self._worker or _Worker()
                return self._worker.ask(expressions, text)
            except BaseException as error:
                # Or the answers that are left would be taken for those of the next request.
                self._drop()
                if isinstance(error, OSError):
                    raise UnavailableError(f"jq can't be run: {error}") from error
                raise

    def _drop(self) -> None:
        old, self._worker = self._worker, None
        if old:
            old.close()
