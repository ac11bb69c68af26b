"""Records metrics and traces for the agent's requests to its API server."""

import time
from collections.abc import Awaitable, Callable

from hyperfed.telemetry import metrics, tracing
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.requests import Reply, Request
from hyperfed_agent.core.workqueue import Call

_REQUESTS = metrics.Counter("hyperfed_agent_requests", "Requests to the API server, but watches")
_DURATION = metrics.Histogram("hyperfed_agent_request_duration_seconds", "Time for such a request")


async def observed(send: Callable[[Request], Awaitable[Reply]], call: Call, core: Core) -> Reply:
    request, ref, started = call.request, call.request.ref, time.monotonic()
    if request.verb == "probe":
        return await send(request)
    parent, attempt = core.trace_of(call.lock) or ("", None)
    with tracing.continued(f"{request.verb} {ref.kind}", parent, "CLIENT"):
        reply = await send(request)
        if parent and attempt:
            about: tracing.Attributes = {
                "hyperfed.cluster": core.cluster,
                "hyperfed.namespace": ref.namespace,
                "hyperfed.object": ref.name,
                "hyperfed.workload.uid": attempt.workload_uid,
                "hyperfed.attempt": attempt.attempt,
                "http.response.status_code": reply.status,
            }
            failed = not (reply.ok or (reply.missing and request.verb == "get"))
            tracing.annotate(about, (reply.reason or "Unavailable") if failed else "")
    _REQUESTS.add(verb=request.verb, code=str(reply.status))
    _DURATION.record(time.monotonic() - started, verb=request.verb)
    return reply
