"""Serves the kubelet's log endpoint, to which an API server forwards requests for a pod's log."""

import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from aiohttp import web

from hyperfed_sandbox.standin.member import Member
from hyperfed_sandbox.standin.node.output import container_statuses
from hyperfed_sandbox.standin.settings import Settings

_NANO = 10**9


async def serve(settings: Settings, members: Mapping[str, Member]) -> None:
    """One port serves every node. The caller's certificate says which member asks."""

    async def logs(request: web.Request) -> web.StreamResponse:
        subject = dict(field for [field] in request.get_extra_info("peercert")["subject"])
        if not (member := members.get(subject.get("organizationName", ""))):
            raise web.HTTPForbidden(text="only a member's API server may read logs")
        return await _logs(member, request)

    app = web.Application()
    app.add_routes([web.get("/containerLogs/{namespace}/{pod}/{container}", logs)])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(settings.tls.cert, settings.tls.key)
    tls.load_verify_locations(settings.tls.ca)
    tls.verify_mode = ssl.CERT_REQUIRED
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", settings.kubelet_port, ssl_context=tls).start()


async def _logs(member: Member, request: web.Request) -> web.StreamResponse:
    path, query = request.match_info, request.query
    name, container = path["pod"], path["container"]
    if not (pod := member.pod(path["namespace"], name)):
        raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
    where = f'container "{container}" in pod "{name}"'
    if not (status := container_statuses(pod).get(container)):
        raise web.HTTPBadRequest(text=f"{where} is waiting to start: ContainerCreating")
    run = status.get("restartCount", 0)
    # While a container waits to restart, its last run is both the present and the previous one.
    if (
        query.get("previous") == "true"
        and "waiting" not in status["state"]
        and (run := run - 1) < 0
    ):
        raise web.HTTPBadRequest(text=f"previous terminated {where} not found")
    since = 0.0
    if "sinceTime" in query:
        since = datetime.fromisoformat(query["sinceTime"]).timestamp() * _NANO
    elif "sinceSeconds" in query:
        since = (time.time() - int(query["sinceSeconds"])) * _NANO
    tail = int(query["tailLines"]) if "tailLines" in query else None
    bytes_left, stamped = int(query.get("limitBytes", 2**62)), query.get("timestamps") == "true"
    lines = member.outputs.of(pod, container, run).read(tail, query.get("follow") == "true")
    response = web.StreamResponse()
    with suppress(ConnectionError):
        await response.prepare(request)
        async for batch in lines:
            wanted = ((_stamp(at) if stamped else b"", text) for at, text in batch if at >= since)
            data = b"".join(b"%s%s\n" % line for line in wanted)
            await response.write(data[:bytes_left])
            if (bytes_left := bytes_left - len(data)) <= 0:
                break
    return response


def _stamp(nanoseconds: int) -> bytes:
    return b"%s.%09dZ " % (_second(nanoseconds // _NANO), nanoseconds % _NANO)


@lru_cache(maxsize=16)
def _second(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()
