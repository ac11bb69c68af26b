"""Hands the user's terminal to a remote command, or guards it against that command's output."""

import codecs
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from hyperfed.sessions import Terminal
from hyperfed.sessions.commands import write_all
from hyperfed_cli.interrupts import interrupts
from hyperfed_cli.output import sanitised
from hyperfed_cli.printers.log_lines import STYLE


class GuardedTerminal:
    """A binary file that drops colours and replaces control characters.

    A carriage return passes, so that a progress bar can redraw its line.
    """

    def __init__(self, file: IO[bytes], encoding: str) -> None:
        self._file, self._encoding = file, encoding
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> int:
        parts = STYLE.sub("", self._decoder.decode(data)).split("\r")
        write_all(self._file, "\r".join(map(sanitised, parts)).encode(self._encoding, "replace"))
        return len(data)

    def flush(self) -> None:
        self._file.flush()


@contextmanager
def _handling(number: signal.Signals, handler: Callable[[int, object], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """A signal that would end the process raises SystemExit, unless `nohup` has it ignored."""

    def leave(number: int, _: object) -> None:
        if interrupts.is_new():
            raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.enter_context(_handling(number, leave))
        yield


@contextmanager
def raw_terminal(descriptor: int) -> Iterator[Terminal]:
    """In raw mode every key, also Ctrl-C, is only input. The result follows the window's size."""
    saved, terminal = termios.tcgetattr(descriptor), Terminal(*os.get_terminal_size(descriptor))

    def restore() -> None:
        with suppress(termios.error):  # The window has been closed.
            termios.tcsetattr(descriptor, termios.TCSADRAIN, saved)

    def resize(number: int, _: object) -> None:
        terminal.resize(*os.get_terminal_size(descriptor))

    with exiting_cleanly(), _handling(signal.SIGWINCH, resize), ExitStack() as stack:
        stack.callback(restore)
        # The default would drop what was typed ahead.
        tty.setraw(descriptor, termios.TCSADRAIN)
        yield terminal
