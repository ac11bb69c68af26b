"""Sends queries down one agent's stream, and matches them with the calls that answer them.

An answer is read only as fast as its receiver takes it. So gRPC's flow control reaches the agent,
and nothing piles up in the hub. A session is a query that also has input, which the agent fetches.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hyperfed.errors import InvalidError, NotFoundError, UnavailableError
from hyperfed.shortening import shortened
from hyperfed.v1.gateway_pb2 import AnswerRequest
from hyperfed.v1.inquiry_pb2 import Answer, Question
from hyperfed.v1.session_pb2 import SessionInput
from hyperfed_services.runtime.clock import Clock

T = TypeVar("T")
Inputs = asyncio.Queue[SessionInput]

OPENING_SECONDS = 3
"""An agent opens its call at once, however long the answer itself then takes."""
MOST_OPEN = 256
MOST_SESSIONS = 128
"""They are counted apart, since they may stay open for days."""
_TROUBLE_LIMIT = 500
_INPUT_BYTES, _LEAST_INPUT_BYTES = 1 << 20, 256
_FOR_SESSIONS = ("pod_choice", "session")


@dataclass(eq=False)
class _Query:
    inputs: Inputs | None
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    parts: asyncio.Queue[AnswerRequest] = field(default_factory=lambda: asyncio.Queue(1))
    ended: asyncio.Future[str] = field(default_factory=asyncio.Future)

    def end(self, why: str) -> None:
        if not self.ended.done():
            self.ended.set_result(why)

    async def unless_ended(self, work: Coroutine[object, object, T]) -> T:
        task = asyncio.create_task(work, name="query")
        try:
            ends: list[asyncio.Future[Any]] = [task, self.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise UnavailableError(self.ended.result())
        finally:
            task.cancel()


class AgentQueries:
    """The open queries of one stream. An agent can't answer a query that was sent to another."""

    def __init__(self, cluster: str, kinds: Iterable[str], clock: Clock) -> None:
        self._clock = clock
        self._agent, self._kinds = f"the agent of {cluster}", frozenset(kinds)
        self._open: dict[str, _Query] = {}
        self._unsent: dict[str, Question] = {}
        self._asked = asyncio.Event()

    def knows(self, kind: str) -> bool:
        return kind in self._kinds

    def close(self) -> None:
        for query in self._open.values():
            query.end(f"{self._agent} has disconnected")

    async def next_question(self) -> Question:
        while not self._unsent:
            self._asked.clear()
            await self._asked.wait()
        return self._unsent.pop(next(iter(self._unsent)))

    async def ask(self, question: Question, inputs: Inputs | None = None) -> AsyncGenerator[Answer]:
        """Raises UnavailableError unless the whole answer comes. Closing it stops the agent."""
        kind = question.WhichOneof("kind")
        if kind not in self._kinds:
            what = (
                "for exec, port-forward and cp" if kind in _FOR_SESSIONS else f"to tell of {kind}"
            )
            raise UnavailableError(f"{self._agent} is too old {what}; upgrade it")
        sessions = sum(query.inputs is not None for query in self._open.values())
        if inputs is not None and sessions >= MOST_SESSIONS:
            raise UnavailableError(f"{self._agent} has {MOST_SESSIONS} sessions open already")
        if inputs is None and len(self._open) - sessions >= MOST_OPEN:
            raise UnavailableError(f"{self._agent} is busy with {MOST_OPEN} other questions")
        id_ = secrets.token_urlsafe(18)
        self._open[id_] = query = _Query(inputs)
        self._unsent[id_] = sent = Question()
        sent.CopyFrom(question)
        sent.id = id_
        self._asked.set()
        try:
            await self._await_opening(query)
            while not (part := await query.unless_ended(query.parts.get())).HasField("end"):
                yield part.answer
            if trouble := shortened(part.end.trouble, _TROUBLE_LIMIT):
                raise UnavailableError(f"{self._agent} can't answer: {trouble}")
        finally:
            query.end("nobody waits for this answer any more")
            del self._open[id_]
            self._unsent.pop(id_, None)

    async def _await_opening(self, query: _Query) -> None:
        try:
            async with self._clock.timeout(OPENING_SECONDS):
                await query.unless_ended(query.opened.wait())
        except TimeoutError:
            raise UnavailableError(f"{self._agent} was silent for {OPENING_SECONDS} s") from None

    async def take(self, id_: str, requests: AsyncIterator[AnswerRequest]) -> None:
        """Pass an answer on. Returns when it is whole, and raises once it is no longer wanted."""
        query = self._open.get(id_)
        if not query or query.opened.is_set():
            raise NotFoundError("no such question awaits this cluster's answer")
        query.opened.set()
        try:
            await query.unless_ended(_pass_on(requests, query.parts))
        except BaseException:
            query.end(f"{self._agent} broke off its answer")
            raise

    async def input_of(self, id_: str) -> AsyncGenerator[SessionInput]:
        """Yields as much of a session's input as its agent should hold at once."""
        query, left = self._open.get(id_), _INPUT_BYTES
        if not query or query.inputs is None:
            raise NotFoundError("this cluster has no such session")
        while left > 0:
            yield (given := await query.unless_ended(query.inputs.get()))
            left -= max(given.ByteSize(), _LEAST_INPUT_BYTES)


async def _pass_on(
    requests: AsyncIterator[AnswerRequest], parts: asyncio.Queue[AnswerRequest]
) -> None:
    async for request in requests:
        await parts.put(request)
        if request.HasField("end"):
            return
    raise InvalidError("an answer closes with `end`")
