"""Serves the kubelet's exec endpoint.

An API server translates a WebSocket of version 5 to SPDY, and passes older ones on as they are.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

import orjson
from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.node.containers import Container
from hyperfed_sandbox.standin.node.processes import Pipe, Process
from hyperfed_sandbox.standin.servers import spdy
from hyperfed_sandbox.standin.servers.channels import V4, Channel, websocket_channels

_NUMBERED = ("stdin", "stdout", "stderr", "error", "resize")
_FLAGS = {"stdin": "input", "stdout": "output", "stderr": "error", "resize": "tty"}
_START_SECONDS = 10
_CTRL_D = b"\x04"


async def serve(containers: Mapping[str, Container], request: web.Request) -> web.StreamResponse:
    name, words = request.match_info["container"], request.query.getall("command", [])
    if container := containers.get(name):
        # Its status says that it runs a moment before it does.
        with suppress(TimeoutError):
            await asyncio.wait_for(container.tried.wait(), _START_SECONDS)
    if not (container and container.running):
        raise web.HTTPInternalServerError(text=f'container not found ("{name}")')
    if not words:
        raise web.HTTPBadRequest(text="you must specify a command")
    wanted = {"error"} | {kind for kind, flag in _FLAGS.items() if request.query.get(flag) == "1"}
    if "resize" in wanted:
        wanted.discard("stderr")
    socket = web.WebSocketResponse(protocols=[V4], compress=False)
    if socket.can_prepare(request):
        async with websocket_channels(request, socket, len(_NUMBERED)) as numbered:
            channels = dict(zip(_NUMBERED, numbered, strict=True))
            for kind in channels.keys() - wanted:
                channels.pop(kind).discard()
            await _execute(container, words, channels)
        return socket
    async with spdy.upgrade(request, V4) as session:
        streams: dict[str, spdy.Stream] = {}
        while not wanted <= streams.keys():
            stream = await session.accept()
            streams[stream.headers.get("streamtype", "")] = stream
        await _execute(container, words, streams)
        await session.finish(*streams.values())
    return web.Response()


async def _execute(
    container: Container, words: Sequence[str], channels: Mapping[str, Channel]
) -> None:
    try:
        process = container.exec(words, tty="resize" in channels)
    except (OSError, ValueError) as error:
        message = f"Internal error occurred: error executing command in container: {error}"
        status = {"status": "Failure", "reason": "InternalError", "code": 500, "message": message}
    else:
        with process:
            status = _exit_status(await _attend(process, channels))
    for channel in channels.values():
        channel.discard()
    await channels["error"].write(orjson.dumps(status))


async def _attend(process: Process, channels: Mapping[str, Channel]) -> int:
    """Connect the process to the channels until it has ended and its output is sent."""
    assert process.stdin
    resize = channels.get("resize")
    async with asyncio.TaskGroup() as tasks:
        inputs = [tasks.create_task(_feed(channels.get("stdin"), process.stdin, bool(resize)))]
        if resize:
            inputs.append(tasks.create_task(_resize(resize, process.stdout)))
        for kind, pipe in (("stdout", process.stdout), ("stderr", process.stderr)):
            if pipe:
                tasks.create_task(_drain(pipe, channels.get(kind)))
        code = await process.wait()
        for task in inputs:
            task.cancel()
    return code


async def _feed(channel: Channel | None, stdin: Pipe, tty: bool) -> None:
    while channel and (data := await channel.read()):
        await stdin.write(data)
    if not tty:
        stdin.close()
    elif channel:
        await stdin.write(_CTRL_D)


async def _drain(pipe: Pipe, channel: Channel | None) -> None:
    while data := await pipe.read():
        if channel:
            await channel.write(data)


async def _resize(channel: Channel, terminal: Pipe) -> None:
    """Each message holds one size. As in a kubelet, a malformed one ends all resizing."""
    with suppress(ValueError, LookupError, TypeError, OverflowError):
        while data := await channel.read():
            size = orjson.loads(data)
            terminal.resize(size["Width"], size["Height"])
    channel.discard()


def _exit_status(code: int) -> Json:
    if not code:
        return {"status": "Success"}
    return {
        "status": "Failure",
        "reason": "NonZeroExitCode",
        "message": f"command terminated with non-zero exit code: {code}",
        "details": {"causes": [{"reason": "ExitCode", "message": str(code)}]},
    }
