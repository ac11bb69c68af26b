"""Passes each query from the hub to its handler, and streams the answer back.

Each answer has its own gRPC call, so that none delays the reports.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import grpc

from hyperfed.errors import HyperfedError
from hyperfed.v1.gateway_pb2 import AnswerEnd, AnswerRequest
from hyperfed.v1.inquiry_pb2 import Answer, Question
from hyperfed.v1.session_pb2 import SessionInput

log = logging.getLogger(__name__)

Inputs = AsyncGenerator[SessionInput]
Handler = Callable[..., AsyncGenerator[Answer]]
"""Takes its field of Question, and yields the parts of the answer. A session's also takes input.

It is resumed only when the hub can take another part, and is cancelled when the caller has gone. If
it raises a HyperfedError, the caller gets that text.
"""


class Dispatcher:
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        self.kinds = tuple(handlers)

    async def answer(self, question: Question, call: Any, inputs: Inputs) -> None:
        """`call` is a fresh call of the gateway's Answer. Returns once that has ended."""
        writer = asyncio.create_task(self._write(question, call, inputs), name="answer")
        try:
            await call.code()
        finally:
            call.cancel()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    async def _write(self, question: Question, call: Any, inputs: Inputs) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(AnswerRequest(question_id=question.id))
            trouble = await self._write_parts(question, call, inputs)
            await call.write(AnswerRequest(end=AnswerEnd(trouble=trouble)))

    async def _write_parts(self, question: Question, call: Any, inputs: Inputs) -> str:
        kind = question.WhichOneof("kind") or ""
        if kind not in self._handlers:
            return "it doesn't know this kind of question"
        arguments = [getattr(question, kind), *([inputs] if kind == "session" else [])]
        try:
            async with aclosing(self._handlers[kind](*arguments)) as parts:
                async for part in parts:
                    await call.write(AnswerRequest(answer=part))
        except HyperfedError as error:
            return str(error)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            raise
        except Exception:
            # A failed query must not stop the agent.
            log.exception("answering a question about %s failed", kind)
            return "it failed; its log has the cause"
        return ""
