"""Intercepts every gRPC call to check its token and to turn errors into statuses."""

import asyncio
import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from hyperfed import errors
from hyperfed.errors import Problem
from hyperfed.transport import PROBLEMS_TRAILER, RETRY_TRAILER
from hyperfed.v1 import api_pb2
from hyperfed_services.runtime.gc import serving
from hyperfed_services.store.etcd import StoreFullError

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[Any, Any]
Serve = Callable[[Any, Context], Awaitable[Any]]

# Agents have credentials of their own. Every other service of ours needs a client's token.
_WITHOUT_CLIENT_TOKEN = "/hyperfed.v1.GatewayService/"
_BETWEEN_HUBS = ("/hyperfed.v1.LeaderService/", "/hyperfed.v1.InquiryService/")
_SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
_PROBLEMS_SENT = 100
# With more than 8 KiB of trailers, a client with gRPC's defaults may see none of them.
_PROBLEM_BYTES = 4000
_DETAIL_BYTES = 1000


class RefusedError(errors.InvalidError):
    """Problems, each with the position of its object in the request."""

    def __init__(self, problems: Iterable[tuple[int, Problem]]) -> None:
        self.indexed = list(problems)[:_PROBLEMS_SENT]
        super().__init__(problem for _, problem in self.indexed)


class SupersededError(errors.HyperfedError):
    """A newer stream of the same cluster has ended this one."""


class DuplicateError(errors.HyperfedError):
    """The member is connected under another name."""


class LagError(errors.HyperfedError):
    """An optimistic call has done nothing, and must be repeated once the cache is current."""


preconditions: ContextVar[Mapping[str, int] | None] = ContextVar("preconditions", default=None)
"""Set for an optimistic call, whose cache may lag.

Such a call may only write, and only on condition that these keys have these revisions.
"""

_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.ABORTED,
    errors.ExpiredError: grpc.StatusCode.OUT_OF_RANGE,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.RateLimitedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AuthError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    StoreFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    SupersededError: grpc.StatusCode.ABORTED,
    DuplicateError: grpc.StatusCode.ALREADY_EXISTS,
}


def problem_messages(problems: Iterable[tuple[int, Problem]]) -> list[api_pb2.Problem]:
    return [
        api_pb2.Problem(index=index, path=p.path, message=p.message, hint=p.hint)
        for index, p in problems
    ]


def _trailer(problems: list[tuple[int, Problem]]) -> bytes:
    sent = api_pb2.Problems()
    for message in problem_messages(problems):
        if sent.problems and sent.ByteSize() + message.ByteSize() > _PROBLEM_BYTES:
            left = len(problems) - len(sent.problems)
            sent.problems.add(index=message.index, message=f"faults left out from here on: {left}")
            break
        sent.problems.append(message)
    return sent.SerializeToString()


def shape_of(handler: Any) -> str:
    """The name of the handler's field that serves."""
    return next(shape for shape in _SHAPES if getattr(handler, shape))


def bearer_token(context: Context) -> str:
    return _token_in(context.invocation_metadata())


def _token_in(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    for key, value in metadata or ():
        if key == "authorization" and isinstance(value, str):
            return value.removeprefix("Bearer ")
    return ""


async def _abort(context: Context, error: Exception) -> NoReturn:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if code is None:
        log.error("a call failed", exc_info=error)
        await context.abort(grpc.StatusCode.INTERNAL, "the hub failed; its log has the cause")
    if isinstance(error, RefusedError):
        context.set_trailing_metadata(((PROBLEMS_TRAILER, _trailer(error.indexed)),))
    if isinstance(error, errors.RateLimitedError):
        context.set_trailing_metadata(((RETRY_TRAILER, str(math.ceil(error.retry_after * 1000))),))
    details = str(error).encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
    await context.abort(code, details, context.trailing_metadata() or ())


def _refusing(error: Exception, note: Callable[[Context], None]) -> Any:
    """Refuses a call as a stream, since otherwise gRPC would read the whole request first."""

    async def refuse(_: object, context: Context) -> NoReturn:
        note(context)
        await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)


class Guard(grpc.aio.ServerInterceptor):
    """`catch_up` runs before a client's call, which may follow a write through another replica."""

    def __init__(
        self,
        check_client: Callable[[str], None],
        check_peer: Callable[[str], None],
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._check_client, self._check_peer, self._catch_up = check_client, check_peer, catch_up

    async def admit(self, method: str, token: str, serve: Serve, streams: bool) -> Serve:
        """Returns the handler for a call. An error refuses the call before its request is read."""
        if method.startswith(_BETWEEN_HUBS):
            self._check_peer(token)
        if method.startswith((_WITHOUT_CLIENT_TOKEN, *_BETWEEN_HUBS)):
            return serve
        self._check_client(token)

        async def caught_up(request: Any, context: Context) -> Any:
            await self._catch_up()
            return await serve(request, context)

        return caught_up

    def refused(self, method: str, token: str, error: Exception, context: Context) -> None:
        """Is called for each call that `admit` refused."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or method.startswith("/grpc."):
            return handler
        field = shape_of(handler)
        token, parse = _token_in(handler_call_details.invocation_metadata), None
        try:
            serve = await self.admit(method, token, getattr(handler, field), field != _SHAPES[0])
        except errors.HyperfedError as error:
            return _refusing(error, partial(self.refused, method, token, error))
        if not handler.request_streaming:
            # Left to gRPC, bytes that are no message would end as UNKNOWN.
            parse, handler = (
                handler.request_deserializer,
                handler._replace(request_deserializer=None),
            )

        async def call(request: Any, context: Context) -> Any:
            with serving(len(request) if parse else 0):
                try:
                    request = parse(request) if parse else request
                    if handler.response_streaming:
                        # Else they go with the first write, and if that is cancelled, gRPC tries
                        # to send them again with the status, and fails.
                        await context.send_initial_metadata(())
                    return await serve(request, context)
                except grpc.aio.InternalError:
                    # A write found the peer gone before gRPC did, which would log it as a fault.
                    raise asyncio.CancelledError from None
                except (grpc.aio.BaseError, grpc.RpcError):
                    raise  # The peer has gone.
                except Exception as error:
                    # The error ends in a cycle, which would keep a large request until the next
                    # full collection.
                    del request
                    traceback.clear_frames(error.__traceback__)
                    await _abort(context, error)

        return handler._replace(**{field: call})
