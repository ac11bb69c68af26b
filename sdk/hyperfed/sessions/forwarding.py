"""Listens on a local port, and gives each connection a session to a port of a job's pod."""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Self

from hyperfed.errors import HyperfedError
from hyperfed.sessions import CHUNK_BYTES, JobPod
from hyperfed.sessions.call import Session, SessionClient
from hyperfed.v1 import session_pb2 as pb

log = logging.getLogger(__name__)

_AT_ONCE = 48
"""Further connections wait to be accepted. It is below the hub's limit for one caller."""
_RESET = struct.pack("ii", 1, 0)

ErrorHandler = Callable[[HyperfedError], object]


class PortForward:
    """It works in background threads until it is closed, also as a context manager."""

    def __init__(
        self,
        client: SessionClient,
        choice: pb.FindPodRequest,
        pod: JobPod,
        pod_port: int,
        local: tuple[str, int],
        on_error: ErrorHandler | None,
    ) -> None:
        self._client, self._choice, self._pod_port = client, choice, pod_port
        self._on_error = on_error or (lambda error: log.warning("%s", error))
        self.pod = pod
        """The pod of the latest connection. Each looks it up anew, and so follows the job."""
        self._listener = _listen(*local)
        self.port: int = self._listener.getsockname()[1]
        """The local port."""
        self._room, self._closed = threading.Semaphore(_AT_ONCE), False
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._room.release()
        # Only a shutdown wakes a thread that waits on a socket.
        for each in (self._listener, *self._connections.copy()):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._client.abort()

    def _accept(self) -> None:
        while self._room.acquire() and not self._closed:
            try:
                local = self._listener.accept()[0]
            except ConnectionError:
                self._room.release()
                continue
            except OSError as error:
                self._report(HyperfedError(f"port {self.port} takes no more connections: {error}"))
                return
            self._connections.add(local)
            threading.Thread(target=self._serve, args=[local], daemon=True).start()

    def _serve(self, local: socket.socket) -> None:
        try:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.pod = pod = self._client.find(self._choice)
            with closing(self._client.open(pod, pb.SessionAction(port=self._pod_port))) as session:
                threading.Thread(target=_send, args=[local, session], daemon=True).start()
                for output in session.outputs():
                    local.sendall(output.stdout)
        except HyperfedError as error:
            # A reset tells the local program that what it got may be incomplete.
            local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            self._report(error)
        except (OSError, ValueError):
            pass  # The local program has left, or gRPC says that the channel is closed.
        finally:
            with suppress(OSError):
                local.shutdown(socket.SHUT_RD)
            local.close()
            self._connections.discard(local)
            self._room.release()

    def _report(self, error: HyperfedError) -> None:
        if not self._closed:
            self._on_error(error)


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        number = error.errno or 0
        why = os.strerror(number) if number > 0 else "there is no such address"
        raise HyperfedError(f"can't listen on port {port} of {address}: {why}") from None


def _send(local: socket.socket, session: Session) -> None:
    with suppress(OSError):
        while data := local.recv(CHUNK_BYTES):
            session.write(data)
    session.end_input()
