"""Counts, times and traces gRPC calls."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import grpc

from hyperfed.telemetry import metrics, tracing
from hyperfed_services.access.rules import RULES, Gate
from hyperfed_services.rpc import Context, shape_of
from hyperfed_services.runtime.clock import Clock

_CALLS = metrics.Counter("hyperfed_calls", "gRPC calls that have ended")
_DURATION = metrics.Histogram("hyperfed_call_duration_seconds", "Time to answer a unary call")
_OUR_FAULTS = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAVAILABLE)


def call_observers(clock: Clock) -> list[grpc.aio.ServerInterceptor]:
    """Returns interceptors to put before the guard, so that they count its refusals too."""
    return [_Observer(clock)] if metrics.enabled() or tracing.enabled() else []


class _Observer(grpc.aio.ServerInterceptor):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        started, path = self._clock.monotonic(), handler_call_details.method
        handler, rule = await continuation(handler_call_details), RULES.get(path)
        if handler is None or rule is None:
            return handler
        shape, method = shape_of(handler), path.rpartition("/")[2]
        serve, unary = getattr(handler, shape), shape == "unary_unary"
        parent = dict(handler_call_details.invocation_metadata or ()).get(tracing.HEADER, "")
        traced = unary and rule.gate is Gate.CLIENT

        async def call(request: Any, context: Context) -> Any:
            attributes = {"rpc.system.name": "grpc", "rpc.method": path[1:]}
            span = tracing.span(path[1:], str(parent), "SERVER", attributes) if traced else None
            code = grpc.StatusCode.OK
            with span or nullcontext():
                try:
                    return await serve(request, context)
                except (Exception, asyncio.CancelledError):
                    # Without a status of ours, it is the peer that has gone.
                    code = context.code() or grpc.StatusCode.CANCELLED
                    raise
                finally:
                    del request  # An error's traceback would keep it, as it would in the guard.
                    failure = code.name if code in _OUR_FAULTS else ""
                    tracing.annotate({"rpc.response.status_code": code.name}, failure)
                    _CALLS.add(method=method, code=code.name)
                    if unary:
                        _DURATION.record(self._clock.monotonic() - started, method=method)

        return handler._replace(**{shape: call})
