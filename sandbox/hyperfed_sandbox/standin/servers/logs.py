"""Serves the kubelet's log endpoint, to which an API server forwards requests for a pod's log."""

import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.node.output import Outputs, container_statuses

_NANO = 10**9


async def serve(outputs: Outputs, pod: Json, request: web.Request) -> web.StreamResponse:
    name, container, query = (
        request.match_info["pod"],
        request.match_info["container"],
        request.query,
    )
    where = f'container "{container}" in pod "{name}"'
    if not (status := container_statuses(pod).get(container)):
        raise web.HTTPBadRequest(text=f"{where} is waiting to start: ContainerCreating")
    if status["state"].get("waiting", {}).get("reason") == "PodInitializing":
        raise web.HTTPBadRequest(text=f"{where} is waiting to start: PodInitializing")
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
    lines = outputs.of(pod, container, run).read(tail, query.get("follow") == "true")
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
