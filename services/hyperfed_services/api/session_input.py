"""Reads a session's input from a call, only as fast as the agent takes it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hyperfed.errors import InvalidError
from hyperfed.sessions import CHUNK_BYTES
from hyperfed.v1.inquiry_pb2 import RelaySessionRequest
from hyperfed.v1.session_pb2 import OpenSessionRequest
from hyperfed_services.gateway.queries import Inputs

_Requests = AsyncIterator[OpenSessionRequest | RelaySessionRequest]
_FRAMING_BYTES = 16


@asynccontextmanager
async def reading_input(requests: _Requests) -> AsyncIterator[Inputs]:
    """After the block, this discards input until the caller closes its side of the call.

    If the call ended first, a gRPC client that is still writing could lose the last output.
    """
    inputs: Inputs = asyncio.Queue(1)
    try:
        async with asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(_read(requests, inputs), name="session-input")
            yield inputs
            discarding = tasks.create_task(_discard(inputs), name="session-end")
            await asyncio.wait([reader])
            discarding.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _read(requests: _Requests, inputs: Inputs) -> None:
    async for request in requests:
        if not request.HasField("input") or request.ByteSize() > CHUNK_BYTES + _FRAMING_BYTES:
            raise InvalidError(f"a session goes on with input, in parts of {CHUNK_BYTES} bytes")
        await inputs.put(request.input)


async def _discard(inputs: Inputs) -> None:
    while True:
        await inputs.get()
