"""Runs a command in a pod, and connects its input and output to local files."""

import select
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO

from hyperfed.errors import HyperfedError, InvalidError
from hyperfed.sessions import CHUNK_BYTES, JobPod, Terminal
from hyperfed.sessions.call import Session, SessionClient
from hyperfed.v1 import session_pb2 as pb

Feed = Callable[[Session], None]
"""Writes a command's input. It runs in a thread of its own."""


@contextmanager
def running(
    client: SessionClient,
    pod: JobPod,
    command: Sequence[str],
    feed: Feed | None = None,
    terminal: Terminal | None = None,
) -> Iterator[Session]:
    """If `feed` fails, the session is cut off, and its error is raised."""
    if isinstance(command, str) or not command:
        raise InvalidError("a command is a list of words, such as ['ls', '-l']")
    action, failures = pb.SessionAction(command=command, stdin=bool(feed)), list[Exception]()
    if terminal:
        action.terminal.columns, action.terminal.rows = terminal.size

    def feed_all(feed: Feed) -> None:
        try:
            feed(session)
            session.end_input()
        except BrokenPipeError:
            pass
        except Exception as error:
            failures.append(error)
            client.abort()

    with closing(client.open(pod, action)) as session:
        if terminal:
            terminal.on_resize = lambda: session.resize(*terminal.size)
            terminal.on_resize()
        if feed:
            # Nothing can interrupt a read of standard input, so the thread may outlive the command.
            threading.Thread(target=feed_all, args=[feed], daemon=True).start()
        try:
            yield session
        except HyperfedError:
            if failures:
                raise failures[0] from None
            raise
        finally:
            if terminal:
                terminal.on_resize = None


def exit_code(session: Session) -> int:
    if session.exit_code is None:
        raise HyperfedError("the session ended without the command's exit code")
    return session.exit_code


def send_file(file: IO[bytes], session: Session) -> None:
    read = getattr(file, "read1", file.read)
    while (data := read(CHUNK_BYTES)) != b"":
        if data is None:  # Another program has made it non-blocking.
            select.select([file], [], [])
        elif isinstance(data, str):
            raise InvalidError("stdin must be bytes, or a file in binary mode")
        else:
            session.write(data)


def write_all(file: IO[bytes], data: bytes) -> None:
    """An unbuffered file may take only a part."""
    while data:
        written: int | None = file.write(data)
        if written is None:
            select.select([], [file], [])
        data = data[written or 0 :]
    file.flush()
