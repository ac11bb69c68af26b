"""Tests exec and port-forward for what a real API server can't be made to do, on a scripted one.

tests/sandbox/test_exec.py tests them on a real one.
"""

import asyncio
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import WSMsgType, web
from aiohttp.test_utils import RawTestServer

from hyperfed.kube import KubeClient, KubeError, pod_exec, pod_port_forward, pod_streams

V4, V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"


@pytest.fixture
async def api(tmp_path):
    """It refuses with `refusal`, or else speaks `protocol` and runs `script`."""
    api = SimpleNamespace(protocol=V5, refusal=None, script=None, tokens=[])

    async def answer(request):
        api.tokens.append(request.headers["Authorization"])
        if api.refusal:
            return web.Response(**api.refusal)
        socket = web.WebSocketResponse(protocols=[api.protocol], autoping=False)
        await socket.prepare(request)
        await api.script(socket)
        return socket

    async with RawTestServer(answer) as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        async with await KubeClient.open(tmp_path / "config", allow_plaintext=True) as api.client:
            yield api


def saying(*messages):
    async def script(socket):
        for message in messages:
            await socket.send_bytes(message)

    return script


async def run(api, stdin=None):
    async with pod_exec(api.client, "ns", "p", ["true"], stdin=bool(stdin)) as process:
        return await process.communicate(stdin)


async def test_a_socket_that_closes_without_a_status_gives_no_exit_code(api):
    api.script = saying(b"\1", b"\1out", b"\2err")
    assert await run(api) == (None, b"out", b"err")


@pytest.mark.parametrize("status", [b"so", b"[]", b'{"status":"","reason":"NonZeroExitCode"}'])
async def test_a_malformed_status_is_an_error(api, status):
    api.script = saying(b"\3" + status)
    with pytest.raises(KubeError) as caught:
        await run(api)
    assert caught.value.message == status.decode()


async def test_version_4_says_that_it_cannot_close_the_input(api):
    api.protocol, api.script = V4, saying()
    async with pod_exec(api.client, "ns", "p", ["cat"], stdin=True) as process:
        assert not process.can_close_stdin
        with pytest.raises(KubeError, match="can't end a command's input"):
            await process.close_stdin()


@pytest.mark.parametrize(("status", "requests"), [(401, 2), (403, 1), (302, 1)])
async def test_a_refusal_has_its_message_and_only_a_401_is_tried_again(api, status, requests):
    api.refusal = {"status": status, "text": "not so", "headers": {"Location": "/elsewhere"}}
    with pytest.raises(KubeError, match="not so") as caught:
        await run(api)
    assert (caught.value.status, api.tokens) == (status, ["Bearer t"] * requests)


async def test_a_failing_source_does_not_look_like_the_end_of_the_input(api):
    seen = asyncio.Future()

    async def script(socket):
        messages = []
        try:
            async for message in socket:
                messages.append(message.data)
        finally:
            seen.set_result(messages)

    async def source():
        yield b"half"
        raise OSError("the source broke")

    api.script = script
    with pytest.raises(OSError, match="the source broke"):
        await run(api, source())
    assert await seen == [b"\0half"]


async def test_a_quiet_socket_is_pinged(api, monkeypatch):
    async def script(socket):
        if (await socket.receive()).type is WSMsgType.PING:
            await saying(b"\0P\0", b"\1P\0", b"\0pinged")(socket)

    monkeypatch.setattr(pod_streams, "_PING_SECONDS", 0.01)
    api.protocol, api.script = V4, script
    async with pod_port_forward(api.client, "ns", "p", 80) as connection:
        assert [await connection.read(), await connection.read()] == [b"pinged", b""]
