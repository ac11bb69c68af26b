"""Hands the user's terminal to a remote command, and restores it afterwards."""

import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from hyperfed.sessions import Terminal


@contextmanager
def raw_terminal(descriptor: int) -> Iterator[Terminal]:
    """In raw mode every key, also Ctrl-C, is only input. The result follows the window's size."""
    saved, terminal = termios.tcgetattr(descriptor), Terminal(*os.get_terminal_size(descriptor))

    def restore() -> None:
        with suppress(termios.error):  # The window has been closed.
            termios.tcsetattr(descriptor, termios.TCSADRAIN, saved)

    def resize(number: int, _: object) -> None:
        terminal.resize(*os.get_terminal_size(descriptor))

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGWINCH):
            handler = resize if number is signal.SIGWINCH else leave
            stack.callback(signal.signal, number, signal.signal(number, handler))
        stack.callback(restore)
        # The default would drop what was typed ahead.
        tty.setraw(descriptor, termios.TCSADRAIN)
        yield terminal
