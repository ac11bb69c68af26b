"""Runs a real agent between a scripted gateway and a real API server."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import yaml

from hyperfed.transport import SERVER_NAME, JoinToken
from hyperfed.v1.gateway_pb2 import ConnectResponse, JoinResponse, Orders
from hyperfed.v1.gateway_pb2_grpc import (
    GatewayServiceServicer,
    add_GatewayServiceServicer_to_server,
)
from hyperfed_agent import AgentSettings, run
from hyperfed_services.runtime.pki import Authority
from tests.agent.objects import CLUSTER, HubView
from tests.support import eventually


class Stream(HubView):
    def __init__(self, hello):
        super().__init__()
        self.hello = hello
        self.outgoing = asyncio.Queue()
        self.heartbeats = 0
        self.saved = []
        self.echoing = True
        self.open = True

    def orders(self, *assignments, **fields):
        self.outgoing.put_nowait(ConnectResponse(orders=Orders(assignments=assignments, **fields)))

    def end(self, code=grpc.StatusCode.UNAVAILABLE):
        self.outgoing.put_nowait(code)

    async def until(self, work, presence, phase=None):
        def reached():
            assert self.presence(work) == presence, self.child(work)
            assert phase in (None, self.child(work).phase), self.child(work)
            return self.child(work)

        return await eventually(reached)


class Gateway(GatewayServiceServicer):
    """It keeps gRPC's limit of 4 MB a message, so a report that isn't cut up would fail."""

    def __init__(self):
        self.nonces = {}
        """By the secret of each valid token: the nonce that it is bound to."""
        self.joins = []
        self.lose_join_answers = False
        self.streams = []
        self.renewing = True
        self.turned_away = None
        """Counts streams that are refused unread, unless it is None."""

    async def Join(self, request, context):
        self.joins.append(request)
        if self.nonces.get(request.secret, "unknown") not in (None, request.nonce):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is used or expired")
        self.nonces[request.secret] = request.nonce
        if self.lose_join_answers:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "lost")
        return JoinResponse(cluster=CLUSTER, credential=f"credential-{request.secret}")

    async def Connect(self, requests, context):
        if self.turned_away is not None:
            self.turned_away += 1
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster was removed")
        stream = Stream((await context.read()).hello)
        stream.authorization = dict(context.invocation_metadata())["authorization"]
        self.streams.append(stream)
        reader = asyncio.create_task(self._read(context, stream))
        try:
            while isinstance(message := await stream.outgoing.get(), ConnectResponse):
                await context.write(message)
            await context.abort(message, "the test said so")
        finally:
            stream.open = False
            reader.cancel()

    async def _read(self, context, stream):
        while (request := await context.read()) is not grpc.aio.EOF:
            if request.HasField("report"):
                stream.apply(request.report)
            elif request.HasField("credential"):
                stream.saved.append(request.credential)
            elif stream.echoing:
                stream.heartbeats += 1
                request.heartbeat.renews_lease = self.renewing
                stream.outgoing.put_nowait(ConnectResponse(heartbeat=request.heartbeat))


class Rig:
    def __init__(self, folder, kubeconfig, namespace):
        self.authority = Authority(folder / "hub", "hub")
        self.gateway = Gateway()
        self.server = grpc.aio.server()
        add_GatewayServiceServicer_to_server(self.gateway, self.server)
        files = self.authority.issue("gateway", [SERVER_NAME])
        pair = (files.key.read_bytes(), files.cert.read_bytes())
        port = self.server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        self.settings = AgentSettings(
            (f"127.0.0.1:{port}",),
            folder / "state",
            kubeconfig,
            join_token=self.token("first"),
            lease_namespace=namespace,
        )
        self.agent = None
        self._seen = 0

    async def __aenter__(self):
        await self.server.start()
        return self

    async def __aexit__(self, *_):
        try:
            await self.stop()
        finally:
            await self.server.stop(None)

    def token(self, secret):
        self.gateway.nonces[secret] = None
        return JoinToken(secret, self.authority.cert_pem).encode()

    def run(self, **changes):
        return run(replace(self.settings, **changes))

    def launch(self, **changes):
        self._seen = len(self.gateway.streams)
        self.agent = asyncio.create_task(self.run(**changes))

    async def start(self, *assignments, **changes):
        """Start the agent, wait for its full report, and give it full orders."""
        self.launch(**changes)
        stream = await self.next_stream()
        stream.orders(*assignments, full=True)
        return stream

    async def next_stream(self, reported=True):
        def opened():
            if self.agent.done():
                self.agent.result()
            return self.gateway.streams[self._seen :]

        stream = (await eventually(opened))[0]
        self._seen += 1
        if reported:
            await eventually(lambda: any(p.full and not p.more for p in stream.parts), 60)
        return stream

    async def stop(self):
        if agent := self.agent:
            self.agent = None
            agent.cancel()
            with suppress(asyncio.CancelledError):
                await agent


def edited_kubeconfig(original, path, cluster=None, user=None):
    config = yaml.safe_load(original.read_text())
    config["clusters"][0]["cluster"] |= cluster or {}
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(yaml.safe_dump(config))
    return path


class Relay:
    """A way to the API server that can be cut. `kubeconfig` leads through it."""

    def __init__(self, original, path):
        self._original, self._path = original, path
        server = yaml.safe_load(original.read_text())["clusters"][0]["cluster"]["server"]
        self._port = urlsplit(server).port
        self._writers = []
        self._cut = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        address = {"server": f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"}
        self.kubeconfig = edited_kubeconfig(self._original, self._path, address)
        return self

    async def __aexit__(self, *_):
        self.cut()
        self._server.close()

    def cut(self):
        self._cut = True
        while self._writers:
            self._writers.pop().transport.abort()

    def mend(self):
        self._cut = False

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, far_writer]
        if self._cut:
            self.cut()
        await asyncio.gather(_pipe(reader, far_writer), _pipe(far_reader, writer))


async def _pipe(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()
