"""Makes the gRPC calls of sessions. They block, and their input comes from other threads."""

import queue
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from hyperfed.client.connection import BlockingConnection, Connection, finish, iterate
from hyperfed.client.retries import Caller
from hyperfed.config import ClientConfig
from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed.sessions import CHUNK_BYTES, JobPod, check_action
from hyperfed.v1 import session_pb2 as pb

_QUEUED_CHUNKS = 4


class _FinalConnection(BlockingConnection):
    """Closing it ends its calls in every thread, and no later call opens it again."""

    def __init__(self, config: ClientConfig) -> None:
        super().__init__(config)
        self._closed = False

    def _open(self, address: str, name: str) -> Any:
        if self._closed:
            raise HyperfedError("the session was closed")
        return super()._open(address, name)

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            await super().close()


class SessionClient(Caller):
    """A connection for sessions alone, so that their data holds up no other call."""

    _connection_type = _FinalConnection

    def find(self, request: pb.FindPodRequest) -> JobPod:
        """It also settles which hub the sessions go to, since they can't be tried again."""
        response = finish(self._call("FindPod", request))
        if response.trouble:
            raise UnavailableError(response.trouble)
        names = {f.name: getattr(response.found, f.name) for f in response.found.DESCRIPTOR.fields}
        return JobPod(**names, several=response.several)

    def open(self, pod: JobPod, action: pb.SessionAction) -> "Session":
        check_action(action)
        names = {field: name for field, name in asdict(pod).items() if field != "several"}
        start = pb.SessionStart(target=pb.PodContainer(**names), action=action)
        return Session(self._connection, start)

    def abort(self) -> None:
        finish(self.close())


class Session:
    """A session that has started. The thread that reads its `outputs` must also close it."""

    def __init__(self, connection: Connection, start: pb.SessionStart) -> None:
        self._inputs: queue.SimpleQueue[pb.SessionInput | None] = queue.SimpleQueue()
        self._room, self._closed = threading.Semaphore(_QUEUED_CHUNKS), False
        self._responses = iterate(connection.stream("OpenSession", self._requests(start), None))
        self.exit_code: int | None = None
        try:
            self._next()
        except BaseException:
            self.close()
            raise

    def _requests(self, start: pb.SessionStart) -> Iterator[pb.OpenSessionRequest]:
        yield pb.OpenSessionRequest(start=start)
        while (given := self._inputs.get()) is not None:
            yield pb.OpenSessionRequest(input=given)
            if given.data:
                self._room.release()

    def write(self, data: bytes) -> None:
        """Waits for room. Raises BrokenPipeError once the session is closed."""
        for start in range(0, len(data), CHUNK_BYTES):
            self._room.acquire()
            if self._closed:
                self._room.release()
                raise BrokenPipeError
            self._inputs.put(pb.SessionInput(data=data[start : start + CHUNK_BYTES]))

    def end_input(self) -> None:
        self._inputs.put(pb.SessionInput(end=True))

    def resize(self, columns: int, rows: int) -> None:
        self._inputs.put(pb.SessionInput(resize=pb.TerminalSize(columns=columns, rows=rows)))

    def outputs(self) -> Iterator[pb.SessionOutput]:
        """Raises unless the session comes to its proper end."""
        while not (output := self._next()).HasField("end"):
            yield output
        self.exit_code = output.end.exit_code if output.end.HasField("exit_code") else None

    def _next(self) -> pb.SessionOutput:
        if (response := next(self._responses, None)) is None:
            raise UnavailableError("the hub broke off the session")
        output: pb.SessionOutput = response.output
        if output.end.trouble:
            raise HyperfedError(output.end.trouble)
        return output

    def close(self) -> None:
        self._closed = True
        self._room.release()
        self._responses.close()
        self._inputs.put(None)
