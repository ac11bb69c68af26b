"""Sends a query to a cluster's agent, through whichever gateway has the agent's stream."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

import grpc

from hyperfed.errors import InvalidError, UnavailableError
from hyperfed.transport import bearer
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed.v1 import inquiry_pb2_grpc as pb_grpc
from hyperfed.v1.leader_pb2 import LocateRequest, LocateResponse
from hyperfed_services.api.session_input import reading_input
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.gateway.queries import Inputs
from hyperfed_services.gateway.service import Gateway
from hyperfed_services.rpc import Context
from hyperfed_services.store import format as fmt

_LOCATE_SECONDS = 2


def _absent(cluster: str) -> UnavailableError:
    return UnavailableError(f"the agent of {cluster} isn't connected")


class AgentProxy:
    """A leader only says which gateway to ask, so answers never delay its decisions."""

    def __init__(
        self,
        leaders: LeaderClient,
        dial: Callable[[str], grpc.aio.Channel],
        token: str,
    ) -> None:
        self._leaders, self._dial = leaders, dial
        self.gateway: Gateway | None = None
        """The gateway in this process, if there is one."""
        self._metadata = bearer(token)

    def ask(
        self, cluster: str, question: pb.Question, inputs: Inputs | None = None
    ) -> AsyncGenerator[pb.Answer]:
        """Raises UnavailableError unless the whole answer comes. Closing it stops the agent."""
        if self.gateway and (queries := self.gateway.queries(cluster)):
            return queries.ask(question, inputs)
        return self._ask_elsewhere(pb.AskRequest(cluster=cluster, question=question), inputs)

    async def _ask_elsewhere(
        self, request: pb.AskRequest, inputs: Inputs | None
    ) -> AsyncGenerator[pb.Answer]:
        address = await self._locate(request.cluster)
        # A connection of its own, so that no report waits behind the answer.
        async with self._dial(address) as channel:
            stub = pb_grpc.InquiryServiceStub(channel)
            call: Any
            if inputs is None:
                call = stub.Ask(request, metadata=self._metadata)
            else:
                call = stub.RelaySession(_relayed(request, inputs), metadata=self._metadata)
            try:
                async for message in call:
                    response = message if inputs is None else message.response
                    if response.trouble:
                        raise UnavailableError(response.trouble)
                    yield response.answer
            except grpc.aio.AioRpcError as error:
                gateway = f"the gateway of {request.cluster} at {address}"
                raise UnavailableError(f"can't reach {gateway}: {error.details()}") from None
            finally:
                call.cancel()

    async def _locate(self, cluster: str) -> str:
        for role in (fmt.AGGREGATOR, fmt.CONTROLLER):
            request = LocateRequest(role=role, cluster=cluster)
            found: LocateResponse | None = None
            with suppress(UnavailableError):
                found = await self._leaders.call(role, "Locate", request, _LOCATE_SECONDS)
            if found is None:
                continue
            if not found.connected:
                raise _absent(cluster)
            return found.gateway
        raise UnavailableError(f"no leader can tell which gateway {cluster} is connected to")


async def _relayed(ask: pb.AskRequest, inputs: Inputs) -> AsyncIterator[pb.RelaySessionRequest]:
    yield pb.RelaySessionRequest(ask=ask)
    while True:
        yield pb.RelaySessionRequest(input=await inputs.get())


class AgentProxyService(pb_grpc.InquiryServiceServicer):
    """Serves the `AgentProxy` of other hub processes with this process's gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Ask(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.AskRequest, context: Context
    ) -> None:
        async with aclosing(self._respond(request)) as responses:
            async for response in responses:
                await context.write(response)

    async def RelaySession(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request_iterator: AsyncIterator[pb.RelaySessionRequest], context: Context
    ) -> None:
        if not ((first := await anext(request_iterator, None)) and first.HasField("ask")):
            raise InvalidError("a session begins with `ask`")
        async with (
            reading_input(request_iterator) as inputs,
            aclosing(self._respond(first.ask, inputs)) as responses,
        ):
            async for response in responses:
                await context.write(pb.RelaySessionResponse(response=response))

    async def _respond(
        self, request: pb.AskRequest, inputs: Inputs | None = None
    ) -> AsyncGenerator[pb.AskResponse]:
        try:
            if not (queries := self._gateway.queries(request.cluster)):
                raise _absent(request.cluster)
            async with aclosing(queries.ask(request.question, inputs)) as answers:
                async for answer in answers:
                    yield pb.AskResponse(answer=answer)
        except UnavailableError as error:
            yield pb.AskResponse(trouble=str(error))
