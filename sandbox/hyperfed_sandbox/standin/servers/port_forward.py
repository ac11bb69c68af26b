"""Serves the kubelet's portForward endpoint.

kubectl's connections share one SPDY session. A WebSocket carries one connection for each port.
"""

import asyncio
from collections.abc import Mapping
from contextlib import closing, suppress

from aiohttp import web

from hyperfed_sandbox.standin.node import ports
from hyperfed_sandbox.standin.node.containers import Container
from hyperfed_sandbox.standin.servers import spdy
from hyperfed_sandbox.standin.servers.channels import V4, Channel, websocket_channels

_CHUNK_BYTES = 32 << 10
_LINGER_SECONDS = 1
"""How long the pod may still answer once the client has finished sending, as with containerd."""


async def serve(containers: Mapping[str, Container], request: web.Request) -> web.StreamResponse:
    # Closing as soon as the client does would drop what it sent last.
    socket = web.WebSocketResponse(protocols=[V4], compress=False, autoclose=False)
    if socket.can_prepare(request):
        numbers = [_port(text) for text in request.query.get("port", "").split(",")]
        if not all(numbers):
            raise web.HTTPBadRequest(text="a port must be a number from 1 to 65535")
        async with (
            websocket_channels(request, socket, 2 * len(numbers)) as channels,
            asyncio.TaskGroup() as tasks,
        ):
            for port, data, error in zip(numbers, channels[::2], channels[1::2], strict=True):
                await data.write(port.to_bytes(2, "little"))
                await error.write(port.to_bytes(2, "little"))
                tasks.create_task(_forward(containers, port, data, error))
        return socket
    async with spdy.upgrade(request, "portforward.k8s.io") as session, asyncio.TaskGroup() as tasks:

        async def forward(data: spdy.Stream, error: spdy.Stream) -> None:
            await _forward(containers, _port(data.headers.get("port", "")), data, error)
            await session.finish(data, error)

        pairs: dict[str, dict[str, spdy.Stream]] = {}
        while True:
            stream = await session.accept()
            pair = pairs.setdefault(request_id := stream.headers.get("requestid", ""), {})
            pair[stream.headers.get("streamtype", "")] = stream
            if "data" in pair and "error" in pair:
                del pairs[request_id]
                tasks.create_task(forward(pair["data"], pair["error"]))


def _port(text: str) -> int:
    """Zero if it is none."""
    return int(text) if text.isdecimal() and len(text) <= 5 and int(text) < 1 << 16 else 0


async def _forward(
    containers: Mapping[str, Container], port: int, data: Channel, error: Channel
) -> None:
    async def inward() -> None:
        with suppress(OSError):
            while chunk := await data.read():
                writer.write(chunk)
                await writer.drain()
            writer.write_eof()
        data.discard()
        await asyncio.sleep(_LINGER_SECONDS)

    async def outward() -> None:
        with suppress(OSError):
            while chunk := await reader.read(_CHUNK_BYTES):
                await data.write(chunk)

    error.discard()
    try:
        reader, writer = await ports.connect(containers.values(), port)
    except OSError as failure:
        data.discard()
        await error.write(f"error forwarding port {port}: {failure}".encode())
        return
    with closing(writer):
        async with asyncio.TaskGroup() as tasks:
            copies = [tasks.create_task(inward()), tasks.create_task(outward())]
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            for copy in copies:
                copy.cancel()
    data.discard()
