"""The stream to the hub, opened again whenever it ends."""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import grpc

from hyperfed import __version__
from hyperfed.transport import bearer, open_channel
from hyperfed.v1.gateway_pb2 import ConnectRequest, ConnectResponse, Heartbeat, Hello
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed_agent.backoff import jittered
from hyperfed_agent.driver import Driver
from hyperfed_agent.identity import Identity

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5
SILENCE_SECONDS = 20
REFUSED_SECONDS = 15
REPLACED_SECONDS = 30
LISTEN_SECONDS = 0.5
_GATHER_SECONDS = 0.002  # After a report, so that a burst of changes shares the next one.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.ALREADY_EXISTS,
)


async def stay_connected(
    hubs: Sequence[str], identity: Identity, plaintext: bool, driver: Driver
) -> None:
    failures, last_complaint, wary = 0, "", False
    for address in itertools.cycle(hubs):
        async with open_channel(address, identity.ca_pem, plaintext=plaintext) as channel:
            stream = _Stream(channel, address, identity, driver)
            code, details = await stream.run(wary)
        # When a write races the hub's refusal, gRPC reports INTERNAL in place of the reason.
        wary = code == grpc.StatusCode.INTERNAL or code in _REFUSALS
        driver.core.disconnected()
        # A hub that greets us and then drops us at once is failing too.
        healthy = stream.answered_at is not None and time.monotonic() - stream.answered_at > 1
        failures = 1 if healthy else failures + 1
        pause = jittered(failures, 0.1, 4)
        if code in _REFUSALS:
            log.error("the hub at %s refuses this agent: %s", address, details)
            pause = REFUSED_SECONDS * random.uniform(1, 1.5)
        elif code == grpc.StatusCode.ABORTED:
            log.error("another agent has connected as cluster %s: %s", identity.cluster, details)
            pause = REPLACED_SECONDS * random.uniform(1, 1.5)
        elif healthy or details != last_complaint:
            log.warning("no stream to the hub at %s: %s", address, details)
        last_complaint = details
        await asyncio.sleep(pause)


class _Stream:
    def __init__(
        self, channel: grpc.aio.Channel, address: str, identity: Identity, driver: Driver
    ) -> None:
        self.answered_at: float | None = None
        self._address = address
        self._identity = identity
        self._driver = driver
        self._call = GatewayServiceStub(channel).Connect(metadata=bearer(identity.credential))
        self._writing = asyncio.Lock()
        self._greeted = asyncio.Event()

    async def run(self, wary: bool) -> tuple[grpc.StatusCode, str]:
        """Returns how the stream ended. If `wary`, it leaves the hub time to refuse it."""
        async with asyncio.TaskGroup() as tasks:
            report = self._report(LISTEN_SECONDS if wary else 0)
            writers = [tasks.create_task(job) for job in (report, self._beat())]
            try:
                return await self._listen()
            finally:
                for writer in writers:
                    writer.cancel()

    async def _listen(self) -> tuple[grpc.StatusCode, str]:
        while True:
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    response = await self._call.read()
            except TimeoutError:
                return grpc.StatusCode.UNAVAILABLE, f"it was silent for {SILENCE_SECONDS} s"
            except grpc.aio.AioRpcError as error:
                return error.code(), error.details() or error.code().name
            if not isinstance(response, ConnectResponse):
                return grpc.StatusCode.OK, "it ended the stream"
            if self.answered_at is None:
                self.answered_at = time.monotonic()
                log.info("connected to %s as cluster %s", self._address, self._identity.cluster)
            if response.HasField("orders"):
                self._driver.core.ordered(response.orders)
                self._driver.stir()

    async def _report(self, pause: float) -> None:
        me = self._identity
        hello = Hello(cluster=me.cluster, agent_version=__version__, member_id=me.member_id)
        await asyncio.sleep(pause)
        alive = await self._write(ConnectRequest(hello=hello))
        self._greeted.set()
        await asyncio.sleep(pause)
        while alive:
            for part in await self._driver.next_report():
                alive = alive and await self._write(ConnectRequest(report=part))
            await asyncio.sleep(_GATHER_SECONDS)

    async def _beat(self) -> None:
        await self._greeted.wait()
        for sequence in itertools.count(1):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(ConnectRequest(heartbeat=Heartbeat(sequence=sequence)))

    async def _write(self, request: ConnectRequest) -> bool:
        """False once the stream has ended. The reading side learns why."""
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async with self._writing:
                await self._call.write(request)
            return True
        return False
