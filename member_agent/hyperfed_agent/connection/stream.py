"""Keeps a gRPC stream open to the hub. Orders come in on it, and reports and heartbeats go out.

When the stream ends, the next hub address is tried after a backoff.
"""

import asyncio
import itertools
import logging
import math
import random
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

import grpc

from hyperfed import __version__
from hyperfed.backoff import doubling
from hyperfed.errors import UnavailableError
from hyperfed.jitter import jittered
from hyperfed.transport import ServerNames, bearer, distrust, open_channel
from hyperfed.v1.gateway_pb2 import ConnectRequest, ConnectResponse, Hello, ReadInputRequest
from hyperfed.v1.gateway_pb2_grpc import GatewayServiceStub
from hyperfed.v1.inquiry_pb2 import Question
from hyperfed.v1.session_pb2 import SessionInput
from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.connection.renewal import Renewal
from hyperfed_agent.core.state.lease import HEARTBEAT_SECONDS
from hyperfed_agent.driver import Driver
from hyperfed_agent.election.election import Election
from hyperfed_agent.queries import Dispatcher

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5
SILENCE_SECONDS = 10
REFUSED_SECONDS = 15
REPLACED_SECONDS = 0.5
LISTEN_SECONDS = 0.5
_LONGEST_REPLACED_SECONDS = 30
_LEAST_SILENCE_SECONDS = 3
_GATHER_SECONDS = 0.002  # After a report, so that a burst of changes shares the next one.
_BURST_GATHER_SECONDS = 0.025  # After one about several jobs.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.ALREADY_EXISTS,
)


class HubConnection:
    def __init__(
        self,
        hubs: Sequence[str],
        identity: Identity,
        plaintext: bool,
        driver: Driver,
        election: Election,
        dispatcher: Dispatcher | None = None,
        renewal: Renewal | None = None,
    ) -> None:
        self._renewal = renewal
        self._hubs = hubs
        self._identity = identity
        self._plaintext = plaintext
        self._driver = driver
        self._election = election
        self._dispatcher = dispatcher or Dispatcher({})
        self._names = ServerNames(plaintext)

    async def run(self) -> None:
        me, count = self._identity, len(self._hubs)
        failures, replacements, wary = 0, 0, False
        last_errors: dict[str, str] = {}
        for address in itertools.cycle(self._hubs):
            stream, code, details = await self._connect(address, wary)
            # When a write races the hub's refusal, gRPC reports INTERNAL in place of the reason.
            wary = code == grpc.StatusCode.INTERNAL or code in _REFUSALS
            self._driver.core.disconnected()
            lasted = 0 if stream.answered_at is None else time.monotonic() - stream.answered_at
            # A hub that greets us and then drops us at once is failing too.
            healthy = lasted > 1
            failures = 1 if healthy else failures + 1
            replacements = 0 if lasted > _LONGEST_REPLACED_SECONDS * 2 else replacements
            # Only a whole round of failures earns a longer pause.
            core = self._driver.core
            longest = max(min(4 * core.slack, (core.shortest_fence or math.inf) / 4), 4)
            pause = jittered(1 if failures % count else failures // count, 0.1, longest)
            if code in _REFUSALS and self._renewal and await self._renewal.catch_up():
                log.info("going on with the credential that another agent has saved")
            elif code in _REFUSALS:
                log.error("the hub at %s refuses this agent: %s", address, details)
                pause = REFUSED_SECONDS * random.uniform(1, 1.5)
            elif code == grpc.StatusCode.ABORTED:
                log.error("another agent has connected as cluster %s: %s", me.cluster, details)
                replacements += 1
                pause = doubling(replacements, REPLACED_SECONDS, _LONGEST_REPLACED_SECONDS)
                # The stream belongs to whoever is sure of the Lease.
                await self._election.until(lambda: self._election.writable_for)
            elif healthy or details != last_errors.get(address):
                log.warning("no stream to the hub at %s: %s", address, details)
            last_errors[address] = details
            await asyncio.sleep(pause)

    async def _connect(self, address: str, wary: bool) -> tuple["_Stream", grpc.StatusCode, str]:
        """Runs one stream to its end."""
        me, others, failures = self._identity, len(self._hubs) > 1, dict[str, str]()
        for name in self._names.of(address):
            channel = open_channel(address, me.ca_pem, plaintext=self._plaintext, name=name)
            async with channel:
                stream = _Stream(
                    channel, address, me, self._driver, self._dispatcher, others, self._renewal
                )
                code, details = await stream.run(wary)
            failures[name] = details
            if not self._names.failed(address, name, details):
                return stream, code, distrust(address, {name: details}) or details
        return stream, code, distrust(address, failures) or details


class _Stream:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        address: str,
        identity: Identity,
        driver: Driver,
        dispatcher: Dispatcher,
        has_others: bool,
        renewal: Renewal | None,
    ) -> None:
        self._renewal = renewal
        self.answered_at: float | None = None
        self._address = address
        self._identity = identity
        self._driver = driver
        self._has_others = has_others
        self._dispatcher = dispatcher
        self._questions: asyncio.Queue[Question] = asyncio.Queue()
        self._stub = GatewayServiceStub(channel)
        self._call = self._stub.Connect(metadata=bearer(self._credential))
        self._writing = asyncio.Lock()
        self._greeted = asyncio.Event()

    @property
    def _credential(self) -> str:
        return (self._renewal.me if self._renewal else self._identity).credential

    async def run(self, wary: bool) -> tuple[grpc.StatusCode, str]:
        """Returns how the stream ended. If `wary`, it leaves the hub time to refuse it."""
        pause = LISTEN_SECONDS if wary else 0
        try:
            return await self._run(pause)
        finally:
            del self._call  # While it is referred to, even a closed channel goes on connecting.

    async def _run(self, pause: float) -> tuple[grpc.StatusCode, str]:
        async with asyncio.TaskGroup() as tasks:
            jobs = self._report(), self._send_heartbeats(pause), self._answer(), self._confirm()
            writers = [tasks.create_task(job) for job in jobs]
            try:
                first = min(CONNECT_SECONDS * self._driver.core.slack, self._patience())
                return await self._listen(first + 2 * pause)
            finally:
                for writer in writers:
                    writer.cancel()

    def _patience(self) -> float:
        """How long the hub may be silent. It leaves time to try another before a fence ends."""
        core = self._driver.core
        fence = core.shortest_fence or math.inf
        return min(SILENCE_SECONDS * core.slack, max(fence / 2, _LEAST_SILENCE_SECONDS))

    async def _listen(self, patience: float) -> tuple[grpc.StatusCode, str]:
        core, unrenewed_since = self._driver.core, time.monotonic()
        while True:
            try:
                async with asyncio.timeout(patience):
                    response = await self._call.read()
            except TimeoutError:
                return grpc.StatusCode.UNAVAILABLE, f"it was silent for {patience:g} s"
            except grpc.aio.AioRpcError as error:
                return error.code(), error.details() or error.code().name
            if not isinstance(response, ConnectResponse):
                return grpc.StatusCode.OK, "it ended the stream"
            now, patience = time.monotonic(), self._patience()
            if self.answered_at is None:
                self.answered_at = now
                log.info("connected to %s as cluster %s", self._address, self._identity.cluster)
            if response.HasField("question"):
                self._questions.put_nowait(response.question)
                continue
            if self._renewal and response.HasField("credential"):
                self._renewal.offer(response.credential)
                continue
            if response.HasField("orders"):
                core.ordered(response.orders)
            else:
                core.echoed(response.heartbeat)
                patience = self._patience()
            self._driver.wake()
            if response.heartbeat.renews_lease or not core.shortest_fence:
                unrenewed_since = now
            elif self._has_others and now - unrenewed_since > patience:
                return grpc.StatusCode.UNAVAILABLE, "it doesn't renew the lease"

    async def _report(self) -> None:
        await self._greeted.wait()
        alive = True
        while alive:
            parts = await self._driver.next_report()
            for part in parts:
                alive = alive and await self._write(ConnectRequest(report=part))
            burst = sum(len(part.children) for part in parts) > 1
            await asyncio.sleep(_BURST_GATHER_SECONDS if burst else _GATHER_SECONDS)

    async def _confirm(self) -> None:
        """Tell the hub of each saved credential. Until then it still accepts the earlier ones."""
        await self._greeted.wait()
        while self._renewal:
            await self._renewal.saved.wait()
            self._renewal.saved.clear()
            await self._write(ConnectRequest(credential=self._credential))

    async def _answer(self) -> None:
        """Answer queries on the stream's own connection, so they reach the same hub replica."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                question = await self._questions.get()
                call = self._stub.Answer(metadata=bearer(self._credential))
                answer = self._dispatcher.answer(question, call, self._read_input(question.id))
                tasks.create_task(answer, name="question")

    async def _read_input(self, question_id: str) -> AsyncGenerator[SessionInput]:
        request = ReadInputRequest(question_id=question_id)
        while True:
            call = self._stub.ReadInput(request, metadata=bearer(self._credential))
            try:
                async for response in call:
                    yield response.input
            except grpc.aio.AioRpcError as error:
                raise UnavailableError(f"the input broke off: {error.details()}") from None
            finally:
                call.cancel()

    async def _send_heartbeats(self, pause: float) -> None:
        me, driver = self._identity, self._driver
        hello = Hello(cluster=me.cluster, agent_version=__version__, member_id=me.member_id)
        hello.renews = self._renewal is not None
        hello.questions.extend(self._dispatcher.kinds)
        await asyncio.sleep(pause)
        await self._write(ConnectRequest(hello=hello))
        await asyncio.sleep(pause)
        while await self._write(ConnectRequest(heartbeat=driver.core.heartbeat(driver.now()))):
            self._greeted.set()
            with suppress(TimeoutError):
                usual = HEARTBEAT_SECONDS * driver.core.slack
                async with asyncio.timeout(min(usual, driver.core.heartbeat_seconds)):
                    await driver.heartbeat_wanted.wait()
            driver.heartbeat_wanted.clear()

    async def _write(self, request: ConnectRequest) -> bool:
        """False once the stream has ended. The reading side learns why."""
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            async with self._writing:
                await self._call.write(request)
            return True
        return False
