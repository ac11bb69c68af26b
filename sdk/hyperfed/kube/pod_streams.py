"""Runs commands in pods and connects to their ports, through the API server's WebSockets.

Each message is a channel's number and then data. Nothing is read ahead or queued beyond the
socket's own buffers, so a slow side holds the other back.
"""

import asyncio
import socket
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Literal, NamedTuple
from urllib.parse import quote

import aiohttp
import orjson
from aiohttp import WSMsgType

from hyperfed.kube.client import KubeClient, KubeError, Socket

_V5, _V4 = "v5.channel.k8s.io", "v4.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_DATA, _ERROR = 0, 1
_MESSAGE_BYTES = 32 << 10
_TAIL_BYTES = 16 << 10
_PING_SECONDS = 20
_FLUSH_SECONDS = 10
_RECEIPT = b"read"
_TRICKLE_BYTES, _TRICKLE_SECONDS = 16 << 10, 0.001
"""Output that comes no faster than this has no backlog behind it."""
_BACKLOG_BYTES = 16 << 20
"""More than the sockets' buffers hold. Input waits for no more output than this."""


class ExecOutput(NamedTuple):
    stream: Literal["stdout", "stderr"]
    data: bytes


class ExecResult(NamedTuple):
    """A command's exit code, if it is known, and the last 16 KiB of each output."""

    exit_code: int | None
    stdout: bytes
    stderr: bytes


class _Channels:
    """The numbered channels of one socket."""

    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self._receiving, self._all_read = asyncio.Event(), asyncio.Event()
        self._all_read.set()
        self._received = self._received_before = 0

    async def send(self, channel: int, data: bytes) -> bool:
        try:
            for start in range(0, len(data), _MESSAGE_BYTES):
                await self.socket.send_bytes(
                    bytes([channel]) + data[start : start + _MESSAGE_BYTES]
                )
                # A send waits only if the buffers are full, and other tasks need their turn.
                await asyncio.sleep(0)
        except (aiohttp.ClientError, OSError):
            return False
        return True

    async def send_in_turn(self, channel: int, data: bytes) -> bool:
        """Like `send`, and leaves nothing unread in the server's socket.

        A server that closes with unread input, or gets some afterwards, resets the connection and
        drops the output that it has yet to send. So each message waits for the pong that follows
        the one before, and for any backlog of output. A message and its ping go out
        together, so the server takes both from its socket, even if it then can't pass them on.
        """
        try:
            for start in range(0, len(data), _MESSAGE_BYTES):
                await self._await_turn()
                self._all_read.clear()
                with _corked(self.socket):
                    await self.socket.send_bytes(
                        bytes([channel]) + data[start : start + _MESSAGE_BYTES]
                    )
                    await self.socket.ping(_RECEIPT)
        except (aiohttp.ClientError, OSError):
            self._all_read.set()
            return False
        return True

    async def _await_turn(self) -> None:
        await self._all_read.wait()
        limit = self._received + _BACKLOG_BYTES
        while self._received < limit and not self.socket.closed:
            if self._receiving.is_set() and self._received - self._received_before < _TRICKLE_BYTES:
                return
            self._received_before = self._received
            await self._receiving.wait()
            await asyncio.sleep(_TRICKLE_SECONDS)

    async def receive(self) -> tuple[int, bytes] | None:
        """The next message that has data, or None once the socket has closed."""
        self._receiving.set()
        try:
            with suppress(aiohttp.ClientError, OSError):
                while True:
                    message = await self.socket.receive()
                    if message.type is WSMsgType.PING:
                        await self.socket.pong(message.data)
                    elif message.type is WSMsgType.PONG:
                        if message.data == _RECEIPT:
                            self._all_read.set()
                    elif message.type is not WSMsgType.BINARY:
                        break
                    elif len(message.data) > 1:
                        self._received += len(message.data)
                        return message.data[0], message.data[1:]
            self._all_read.set()
            return None
        finally:
            self._receiving.clear()

    async def keep_alive(self) -> None:
        """Ping, so that load balancers keep a quiet socket.

        No answer is required, since the server reads nothing while a command leaves its input
        unread. No ping goes out while our reader lags, since a server that has closed meanwhile
        would reset the connection and drop the rest of the output.
        """
        with suppress(aiohttp.ClientError, OSError):
            while True:
                await asyncio.sleep(_PING_SECONDS)
                if self._receiving.is_set():
                    await self.socket.ping()


@contextmanager
def _corked(websocket: Socket) -> Iterator[None]:
    """On Linux, the block's writes share their packets."""

    def cork(on: bool) -> None:
        if (tcp := websocket.get_extra_info("socket")) and hasattr(socket, "TCP_CORK"):
            with suppress(OSError, ValueError):  # It has closed.
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)

    cork(True)
    try:
        yield
    finally:
        cork(False)


class PodExec:
    """A command in a container. One task reads its `output` while others may write."""

    def __init__(self, channels: _Channels, paced: bool) -> None:
        self._channels = channels
        self._send = channels.send_in_turn if paced else channels.send
        self.exit_code: int | None = None
        """It is set when `output` ends, unless the socket closed without a status.

        An API server also reports 0 if it loses its connection to the kubelet. So a command whose
        success matters must give a sign of its own.
        """

    @property
    def can_close_stdin(self) -> bool:
        """Whether the server speaks version 5, as it does by default from Kubernetes 1.30."""
        return self._channels.socket.protocol == _V5

    async def write(self, data: bytes) -> bool:
        """Send standard input. False means that the socket has closed, and `output` tells why."""
        return await self._send(_STDIN, data)

    async def close_stdin(self) -> None:
        if not self.can_close_stdin:
            message = f"the API server can't end a command's input, since it lacks {_V5}"
            raise KubeError(501, "NotImplemented", message)
        await self._send(_CLOSE, bytes([_STDIN]))

    async def resize(self, columns: int, rows: int) -> None:
        await self._channels.send(_RESIZE, orjson.dumps({"Width": columns, "Height": rows}))

    async def output(self) -> AsyncIterator[ExecOutput]:
        """Yield what the command prints until it ends.

        The API server accepts the socket before it asks the kubelet. So this is where a KubeError
        says that the container isn't running, or that the command can't start.
        """
        while message := await self._channels.receive():
            channel, data = message
            if channel == _STATUS:
                self.exit_code = _exit_code(data)
                return
            if channel in (_STDOUT, _STDERR):
                yield ExecOutput("stdout" if channel == _STDOUT else "stderr", data)

    async def communicate(self, stdin: AsyncIterable[bytes] | None = None) -> ExecResult:
        """Send `stdin` and wait for the command's end. An error of `stdin` is raised as it is.

        The input is then closed, if the server can do that. Where it can't, the command must
        know by itself how much to read.
        """
        tails = {"stdout": b"", "stderr": b""}

        async def collect() -> None:
            async for stream, data in self.output():
                tails[stream] = (tails[stream] + data)[-_TAIL_BYTES:]

        async def feed(chunks: AsyncIterable[bytes]) -> None:
            async for chunk in chunks:
                if not await self.write(chunk):
                    return
            if self.can_close_stdin:
                await self.close_stdin()

        collecting = asyncio.create_task(collect())
        tasks = [collecting, *([] if stdin is None else [asyncio.create_task(feed(stdin))])]
        try:
            for ended in asyncio.as_completed(tasks):
                await ended
                if collecting.done():
                    collecting.result()
                    break
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return ExecResult(self.exit_code, tails["stdout"], tails["stderr"])


class PodConnection:
    """One TCP connection to a pod's port. The protocol can't close only one direction."""

    def __init__(self, channels: _Channels) -> None:
        self._channels = channels
        self._opened: set[int] = set()

    async def write(self, data: bytes) -> bool:
        """False means that the socket has closed, and `read` tells why."""
        return await self._channels.send(_DATA, data)

    async def read(self) -> bytes:
        """The next bytes, or none at the end. A KubeError says, for one, that nothing listens."""
        while message := await self._channels.receive():
            channel, data = message
            if channel not in self._opened:
                # Each channel begins with the port's number.
                self._opened.add(channel)
                data = data[2:]
            if data and channel == _ERROR:
                raise KubeError(502, "BadGateway", data.decode(errors="replace"))
            if data:
                return data
        return b""


@asynccontextmanager
async def pod_exec(
    client: KubeClient,
    namespace: str,
    pod: str,
    command: Sequence[str],
    *,
    container: str = "",
    stdin: bool = False,
    tty: bool = False,
    only_v4: bool = False,
    paced: bool = False,
) -> AsyncIterator[PodExec]:
    """Start a command, with no shell. With `tty`, all that it prints comes as stdout.

    Leaving the block drops the connection. A real node may let the command run on.
    With `only_v4` its input can't be closed, but the API server only passes the socket on, so an
    exit code of 0 is the node's own. `paced` input is slower, but a command may leave it unread
    without losing the end of its output.
    """
    wanted = {"stdin": stdin, "stdout": True, "stderr": not tty, "tty": tty}
    query = [("command", word) for word in command]
    query += [(name, "true") for name, on in wanted.items() if on]
    query += [("container", container)] if container else []
    protocols = (_V4,) if only_v4 else (_V5, _V4)
    async with _open(client, namespace, pod, "exec", query, protocols) as channels:
        yield PodExec(channels, paced)


@asynccontextmanager
async def pod_port_forward(
    client: KubeClient, namespace: str, pod: str, port: int
) -> AsyncIterator[PodConnection]:
    """Connect to a port on the pod's loopback. Each connection takes a socket of its own."""
    query = [("ports", str(port))]
    async with _open(client, namespace, pod, "portforward", query, (_V4,)) as channels:
        yield PodConnection(channels)
        # An orderly close delivers what was written last.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await channels.socket.close()


@asynccontextmanager
async def _open(
    client: KubeClient,
    namespace: str,
    pod: str,
    subresource: str,
    query: Sequence[tuple[str, str]],
    protocols: Sequence[str],
) -> AsyncIterator[_Channels]:
    path = f"/api/v1/namespaces/{quote(namespace, '')}/pods/{quote(pod, '')}/{subresource}"
    async with client.socket(path, query, protocols) as socket:
        channels = _Channels(socket)
        pings = asyncio.create_task(channels.keep_alive())
        try:
            yield channels
        finally:
            pings.cancel()


def _exit_code(message: bytes) -> int:
    try:
        status = orjson.loads(message)
        if status["status"] == "Success":
            return 0
        if status.get("reason") == "NonZeroExitCode":
            causes = {cause["reason"]: cause["message"] for cause in status["details"]["causes"]}
            return int(causes["ExitCode"])
    except (ValueError, LookupError, TypeError):
        status = {"message": message[:500].decode(errors="replace")}
    raise KubeError.of(status)
