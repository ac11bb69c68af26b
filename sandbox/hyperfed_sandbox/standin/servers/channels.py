"""Defines a channel, one of the byte streams that share a connection, and those of a WebSocket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import WSMsgType, web

V4 = "v4.channel.k8s.io"
_QUEUED_MESSAGES = 4


class Channel:
    """While its reader lags, the whole connection waits, as with a real kubelet."""

    def __init__(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._queue = asyncio.Queue[bytes](_QUEUED_MESSAGES)
        self._ended = False

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        return b"" if self._ended and self._queue.empty() else await self._queue.get()

    async def write(self, data: bytes) -> None:
        with suppress(ConnectionError):
            await self._send(data)

    async def deliver(self, data: bytes) -> None:
        if data and not self._ended:
            await self._queue.put(data)

    def end(self) -> None:
        """Take no more input. What has come can still be read."""
        self._ended = True
        if self._queue.empty():
            self._queue.put_nowait(b"")

    def discard(self) -> None:
        """Drop its input from now on, so that the other channels go on."""
        while not self._queue.empty():
            self._queue.get_nowait()
        self.end()


@asynccontextmanager
async def websocket_channels(
    request: web.Request, socket: web.WebSocketResponse, count: int
) -> AsyncIterator[list[Channel]]:
    """Accept the socket. Each message starts with its channel's number."""

    async def send(number: int, data: bytes) -> None:
        await socket.send_bytes(bytes([number]) + data)

    async def receive() -> None:
        async for message in socket:
            if message.type is WSMsgType.BINARY and message.data and message.data[0] < count:
                await channels[message.data[0]].deliver(message.data[1:])
        for channel in channels:
            channel.end()

    channels = [Channel(partial(send, number)) for number in range(count)]
    await socket.prepare(request)
    receiving = asyncio.create_task(receive())
    try:
        yield channels
    finally:
        receiving.cancel()
    await asyncio.wait([receiving])
    await socket.close()
