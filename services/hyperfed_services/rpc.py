"""What every call goes through: the check of its token, and errors turned into statuses."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc

from hyperfed import errors
from hyperfed.errors import Problem
from hyperfed.transport import PROBLEMS_TRAILER
from hyperfed.v1 import api_pb2
from hyperfed_services.store.etcd import StoreFullError

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[Any, Any]

# Agents have credentials of their own. Every other service of ours needs a client's token.
_WITHOUT_CLIENT_TOKEN = "/hyperfed.v1.GatewayService/"
_PROBLEMS_SENT = 100


class RefusedError(errors.InvalidError):
    """Problems, each with the position of its object in the request."""

    def __init__(self, problems: Iterable[tuple[int, Problem]]) -> None:
        self.indexed = list(problems)[:_PROBLEMS_SENT]
        super().__init__(problem for _, problem in self.indexed)


class SupersededError(errors.HyperfedError):
    """A newer stream of the same cluster has ended this one."""


class DuplicateError(errors.HyperfedError):
    """The member is connected under another name."""


_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.ABORTED,
    errors.ExpiredError: grpc.StatusCode.OUT_OF_RANGE,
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


def bearer_token(context: Context) -> str:
    for key, value in context.invocation_metadata() or ():
        if key == "authorization" and isinstance(value, str):
            return value.removeprefix("Bearer ")
    return ""


async def _abort(context: Context, error: Exception) -> NoReturn:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if code is None:
        log.error("a call failed", exc_info=error)
        await context.abort(grpc.StatusCode.INTERNAL, "the hub failed; its log has the cause")
    if isinstance(error, RefusedError):
        problems = api_pb2.Problems(problems=problem_messages(error.indexed))
        context.set_trailing_metadata(((PROBLEMS_TRAILER, problems.SerializeToString()),))
    await context.abort(code, str(error)[:2000], context.trailing_metadata() or ())


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, check_client: Callable[[str], None]) -> None:
        self._check_client = check_client

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or method.startswith("/grpc."):
            return handler
        needs_token = not method.startswith(_WITHOUT_CLIENT_TOKEN)
        field = next(
            f for f in ("unary_unary", "unary_stream", "stream_stream") if getattr(handler, f)
        )
        serve = getattr(handler, field)

        async def call(request: Any, context: Context) -> Any:
            try:
                if needs_token:
                    self._check_client(bearer_token(context))
                return await serve(request, context)
            except (grpc.aio.BaseError, grpc.RpcError):
                raise  # The peer has gone.
            except Exception as error:
                await _abort(context, error)

        return handler._replace(**{field: call})
