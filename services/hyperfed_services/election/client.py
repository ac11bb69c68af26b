"""Calls the leaders: directly if they are in this process, and otherwise by gRPC."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import grpc

from hyperfed.errors import HyperfedError, InvalidError, UnavailableError
from hyperfed.transport import bearer
from hyperfed.v1 import leader_pb2 as pb
from hyperfed.v1.leader_pb2_grpc import LeaderServiceStub
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.rpc import DuplicateError, SupersededError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.listers import Listers

log = logging.getLogger(__name__)
_WARNING_SECONDS = 10
_ALIVE_SECONDS = 2
_VERDICTS: dict[grpc.StatusCode, Callable[[str], HyperfedError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidError,
    grpc.StatusCode.ABORTED: SupersededError,
    grpc.StatusCode.ALREADY_EXISTS: DuplicateError,
}


class _Leader(NamedTuple):
    term: str
    address: str
    """Empty in this process."""


class LeaderClient:
    """A call raises UnavailableError if nobody leads, or once its leader has been replaced."""

    def __init__(
        self,
        listers: Listers,
        leader_service: LeaderService,
        dial: Callable[[str], grpc.aio.Channel],
        token: str,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._listers, self._leader_service, self._dial = listers, leader_service, dial
        self._metadata = bearer(token)
        self._channels: dict[tuple[str, bool], tuple[grpc.aio.Channel, Any]] = {}
        self._calls: dict[asyncio.Timeout, tuple[str, _Leader]] = {}
        self._warned = 0.0
        listers.listen(self._on_delta)

    def _leader(self, role: str) -> _Leader | None:
        record = self._listers.guards.get(f"{fmt.LEADER}/{role}")
        term = self._leader_service.terms.get(role)
        if term and (not record or record["term"] == term.term):
            return _Leader(term.term, "")
        return _Leader(record["term"], record["address"]) if record else None

    @property
    def led(self) -> bool:
        return any(map(self._leader, fmt.ROLES))

    def _on_delta(self, delta: Delta) -> None:
        if any(name.startswith(fmt.LEADER) for name in delta.records.get(fmt.GUARDS, ())):
            for scope, (role, leader) in self._calls.items():
                if self._leader(role) != leader and not scope.expired():
                    scope.reschedule(0)

    def _stub(self, leader: _Leader, *, bulk: bool) -> Any:
        """Reports have a connection of their own, so that no heartbeat waits behind them."""
        key = leader.address, bulk
        if key not in self._channels:
            channel = self._dial(leader.address)
            self._channels[key] = channel, LeaderServiceStub(channel)
        return self._channels[key][1]

    async def _close_unused_channels(self) -> None:
        """Closes channels to former leaders, so that one that leads again is dialled at once."""
        if not self._channels:
            return
        used = {leader.address for leader in map(self._leader, fmt.ROLES) if leader}
        if any(address not in used for address, _ in self._channels):
            used.update(leader.address for _, leader in self._calls.values())
        for channel, _ in [self._channels.pop(k) for k in list(self._channels) if k[0] not in used]:
            await channel.close()

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1][0].close()

    @asynccontextmanager
    async def _reaching(self, role: str, seconds: float | None) -> AsyncIterator[_Leader]:
        await self._close_unused_channels()
        if not (leader := self._leader(role)):
            raise UnavailableError(f"no {role} leads at the moment")
        try:
            async with self._clock.timeout(seconds) as scope:
                self._calls[scope] = role, leader
                try:
                    yield leader
                finally:
                    del self._calls[scope]
        except TimeoutError:
            raise UnavailableError(f"the leading {role} didn't answer") from None
        except grpc.aio.AioRpcError as error:
            if verdict := _VERDICTS.get(error.code()):
                raise verdict(error.details() or "") from None
            text = f"can't reach the {role} at {leader.address}: {error.details()}"
            if self._clock.monotonic() - self._warned > _WARNING_SECONDS:
                self._warned = self._clock.monotonic()
                log.warning("%s", text)
            raise UnavailableError(text) from None

    async def call(self, role: str, method: str, request: object, seconds: float) -> Any:
        async with self._reaching(role, seconds) as leader:
            if not leader.address:
                return await getattr(self._leader_service, method)(request, None)
            stub = self._stub(leader, bulk=False)
            return await getattr(stub, method)(request, metadata=self._metadata)

    async def forward(
        self, opening: pb.Opening, opened: float, messages: AsyncIterator[pb.ForwardRequest]
    ) -> None:
        """`opened` is when the agent's stream began, by the monotonic clock."""
        async with self._reaching(opening.role, None) as leader:
            if not leader.address:
                return await self._leader_service.listen(opening, opened, messages)
            call = self._stub(leader, bulk=True).Forward(metadata=self._metadata)
            try:
                await call.wait_for_connection()
                opening.age_seconds = self._clock.monotonic() - opened
                await _write(call, pb.ForwardRequest(opening=opening))
                await call.read()
                await _pump(call, messages, self._clock)
            finally:
                call.cancel()


async def _write(call: Any, message: pb.ForwardRequest) -> None:
    # The reading side learns why a stream has ended.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(message)


async def _pump(call: Any, messages: AsyncIterator[pb.ForwardRequest], clock: Clock) -> None:
    writing = asyncio.Lock()

    async def send() -> None:
        async for message in messages:
            async with writing:
                await _write(call, message)
            del message  # A full report would stay in memory until the next one.

    async def keep_alive() -> None:
        while True:
            await clock.sleep(_ALIVE_SECONDS)
            async with writing:
                await _write(call, pb.ForwardRequest())

    senders = [asyncio.create_task(job(), name="forward") for job in (send, keep_alive)]
    try:
        await call.read()
    finally:
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)
