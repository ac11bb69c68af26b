"""Serves the gRPC methods that agents call: Join, Connect, Answer, ReadInput and FetchBundle."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from hyperfed.errors import (
    AuthError,
    ForbiddenError,
    HyperfedError,
    InvalidError,
    NotFoundError,
    UnavailableError,
)
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed.v1 import gateway_pb2_grpc as pb_grpc
from hyperfed_services.access.credentials import AgentCredentials
from hyperfed_services.bundles.records import BundleId
from hyperfed_services.bundles.service import send
from hyperfed_services.bundles.store import BundleStore
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.gateway.assignments import AssignmentCache, Outbox
from hyperfed_services.gateway.bundles import BundleNeed
from hyperfed_services.gateway.failures import collect
from hyperfed_services.gateway.queries import OPENING_SECONDS, AgentQueries
from hyperfed_services.gateway.relay import Relay
from hyperfed_services.gateway.saved_logs import collect_logs
from hyperfed_services.rpc import Context, DuplicateError, SupersededError, bearer_token
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.pacing import heartbeat_pause
from hyperfed_services.saved_logs.store import LogStore
from hyperfed_services.store import format as fmt
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)
_SILENCE_SECONDS = 15
"""An agent that sends nothing, or takes nothing, for this long is cut off."""
_BEATS_OF_SILENCE = 3
_WITHOUT_ETCD_SECONDS = 5
_MOST_REPORT_BYTES = 256 << 20


@dataclass(eq=False)
class _Session:
    cluster: str
    credential: str
    member_id: str
    outbox: Outbox
    relay: Relay
    queries: AgentQueries
    renews: bool = False
    shown: str = ""
    """The latest credential that the agent has shown that it holds."""
    showed: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Future[HyperfedError | None] = field(default_factory=asyncio.Future)
    silence: float = _SILENCE_SECONDS
    beat: int = 0
    beaten: asyncio.Event = field(default_factory=asyncio.Event)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def end(self, error: HyperfedError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            self.queries.close()


class Gateway(pb_grpc.GatewayServiceServicer):
    def __init__(
        self,
        store: StoreWriter,
        agent_credentials: AgentCredentials,
        register: Callable[[str], Awaitable[None]],
        leaders: LeaderClient,
        bundles: BundleStore,
        saved_logs: LogStore | None,
        clock: Clock,
        address: str,
    ) -> None:
        self._clock = clock
        self._store, self._cache, self._listers, self._agent_credentials = (
            store,
            store.cache,
            store.listers,
            agent_credentials,
        )
        self._register, self._leaders, self._address = register, leaders, address
        self._bundles, self._saved_logs = bundles, saved_logs
        self._assignments = AssignmentCache(store.listers, clock)
        self._sessions: dict[str, _Session] = {}
        self._by_member: dict[str, _Session] = {}
        self._replays = asyncio.Lock()
        self._loads = store.listers.loads
        store.listers.listen(self._on_delta)

    def _on_delta(self, delta: Delta) -> None:
        if self._loads != self._listers.loads:
            # The store may have gone back in time, and only a new stream repeats old successes.
            self._loads = self._listers.loads
            for each in list(self._sessions.values()):
                self._close(each, UnavailableError("the hub has read its store anew"))
        for cluster in delta.records.get(fmt.CREDENTIALS, ()):
            if session := self._sessions.get(cluster):
                try:
                    self._agent_credentials.check_agent(session.credential)
                except AuthError as error:
                    self._close(session, error)
        for cluster in (
            self._sessions.keys() - self._listers.catalog.clusters if delta.of_clusters else ()
        ):
            self._close(self._sessions[cluster], UnavailableError("the cluster's record is gone"))

    def queries(self, cluster: str) -> AgentQueries | None:
        """None unless this gateway holds the cluster's stream."""
        session = self._sessions.get(cluster)
        return session.queries if session else None

    async def disconnect_without_etcd(self) -> None:
        """Ends the streams while etcd is unreachable, so that agents try another gateway."""
        while True:
            await self._clock.sleep(_WITHOUT_ETCD_SECONDS / 10)
            if self._store.etcd.silence > _WITHOUT_ETCD_SECONDS:
                with suppress(UnavailableError):
                    await self._store.etcd.revision(1)  # Perhaps only this process stood still.
                    continue
                for session in list(self._sessions.values()):
                    self._close(session, UnavailableError("this hub has lost etcd"))

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        cluster, credential = await self._agent_credentials.redeem(
            request.secret, request.nonce, request.renews
        )
        log.info("cluster %s has joined", cluster)
        return pb.JoinResponse(cluster=cluster, credential=credential)

    async def Connect(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request_iterator: AsyncIterator[pb.ConnectRequest], context: Context
    ) -> None:
        session = await self._open(bearer_token(context), request_iterator)
        tasks = [
            asyncio.create_task(self._read(session, request_iterator), name="gateway-read"),
            asyncio.create_task(self._write(session, context), name="gateway-write"),
            asyncio.create_task(self._echo(session, context), name="gateway-echo"),
            asyncio.create_task(self._ask(session, context), name="gateway-ask"),
            *(asyncio.create_task(session.relay.run(role), name=role) for role in fmt.ROLES),
        ]
        if session.queries.knows("failures"):
            failures = collect(self._store, session.cluster, session.queries, self._clock)
            tasks.append(asyncio.create_task(failures, name="gateway-failures"))
        if (queries := session.queries).knows("saved_logs"):
            logs = collect_logs(
                self._saved_logs, self._listers, session.cluster, queries, self._clock
            )
            tasks.append(asyncio.create_task(logs, name="gateway-logs"))
        if session.renews:
            tasks.append(asyncio.create_task(self._renew(session, context), name="gateway-renew"))
            tasks.append(asyncio.create_task(self._end_earlier(session), name="gateway-renewed"))
        try:
            ends: list[asyncio.Future[Any]] = [session.ended, *tasks]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if session.ended.done() and (error := session.ended.result()):
                raise error
            for task in (task for task in tasks if task.done()):
                task.result()
        except TimeoutError:
            raise UnavailableError(f"the stream stalled for {session.silence:.0f} s") from None
        finally:
            self._close(session, None)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def Answer(
        self, request_iterator: AsyncIterator[pb.AnswerRequest], context: Context
    ) -> pb.AnswerResponse:
        cluster, first = self._agent_credentials.check_agent(bearer_token(context)), None
        with suppress(TimeoutError):
            async with self._clock.timeout(OPENING_SECONDS):
                first = await anext(request_iterator, None)
        if not (first and first.question_id):
            raise InvalidError("an answer begins with the id of its question")
        if not (queries := self.queries(cluster)):
            raise NotFoundError(f"this gateway doesn't hold the stream of {cluster}")
        # An agent that doesn't report a renewal shows it here.
        self._note_shown(self._sessions[cluster], bearer_token(context))
        await queries.take(first.question_id, request_iterator)
        return pb.AnswerResponse()

    async def ReadInput(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.ReadInputRequest, context: Context
    ) -> None:
        cluster = self._agent_credentials.check_agent(bearer_token(context))
        if not (queries := self.queries(cluster)):
            raise NotFoundError(f"this gateway doesn't hold the stream of {cluster}")
        async with aclosing(queries.input_of(request.question_id)) as inputs:
            async for given in inputs:
                await context.write(pb.ReadInputResponse(input=given))

    async def FetchBundle(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.FetchBundleRequest, context: Context
    ) -> None:
        cluster = self._agent_credentials.check_agent(credential := bearer_token(context))
        id_ = BundleId.checked(request.namespace, request.name)
        need = BundleNeed(self._assignments.clusters[cluster], id_)

        def check() -> None:
            self._agent_credentials.check_agent(credential)
            if not need.holds():
                raise ForbiddenError(f"{cluster} has no child that needs {id_}")

        # The agent's order may have come from a gateway that was ahead of this one.
        await self._cache.sync()
        check()
        download = self._bundles.download(id_, request.offset, f"cluster {cluster}")
        async with aclosing(download) as chunks:
            async for chunk, size in chunks:
                check()
                await send(context, pb.FetchBundleResponse(chunk=chunk, size=size), self._clock)

    async def _open(self, credential: str, requests: AsyncIterator[pb.ConnectRequest]) -> _Session:
        cluster = self._agent_credentials.check_agent(credential)
        first = await anext(requests, None)
        if not (first and first.HasField("hello")):
            raise InvalidError("a stream begins with Hello")
        hello = first.hello
        if hello.cluster != cluster:
            raise AuthError(f"this credential speaks for {cluster}, not for {hello.cluster[:63]}")
        # The agent may come from a gateway that was ahead of this one.
        await self._cache.sync()
        self._agent_credentials.check_agent(credential)
        # After the database was emptied, a credential is all that is left of a cluster.
        await self._register(cluster)
        await self._agent_credentials.end_earlier(credential)
        self._agent_credentials.check_agent(credential)
        if (other := self._by_member.get(hello.member_id)) and other.cluster != cluster:
            raise DuplicateError(f"this member is already connected as {other.cluster}")
        if older := self._sessions.get(cluster):
            self._close(older, SupersededError(f"another agent of {cluster} has connected"))
        relay = Relay(
            self._leaders,
            self._listers,
            cluster,
            hello.member_id,
            self._clock,
            self._address,
            self._replays,
        )
        outbox, queries = (
            self._assignments.open(cluster),
            AgentQueries(cluster, hello.questions, self._clock),
        )
        session = _Session(
            cluster, credential, hello.member_id, outbox, relay, queries, hello.renews
        )
        self._sessions[cluster] = session
        if hello.member_id:
            self._by_member[hello.member_id] = session
        log.info("the agent of %s is connected", cluster)
        return session

    def _close(self, session: _Session, error: HyperfedError | None) -> None:
        session.end(error)
        if self._sessions.get(session.cluster) is session:
            del self._sessions[session.cluster]
            self._by_member.pop(session.member_id, None)
            self._assignments.clusters[session.cluster].outbox = None
            log.info("the agent of %s is gone", session.cluster)

    async def _read(self, session: _Session, requests: AsyncIterator[pb.ConnectRequest]) -> None:
        parts, size = list[pb.Report](), 0
        while True:
            async with self._clock.timeout(session.silence):
                request = await anext(requests, None)
            if request is None or session.ended.done():
                return
            if request.HasField("heartbeat"):
                session.beat = request.heartbeat.sequence
                session.beaten.set()
                # Set before the next wait begins, and never lowered: the agent may not have heard.
                pause = heartbeat_pause(len(self._listers.catalog.clusters))
                session.silence = max(session.silence, _BEATS_OF_SILENCE * pause)
            elif request.HasField("credential"):
                self._note_shown(session, request.credential)
            elif request.HasField("report"):
                parts.append(request.report)
                if not request.report.more:
                    session.relay.add(parts)
                    parts, size = [], 0
                elif (size := size + request.ByteSize()) > _MOST_REPORT_BYTES:
                    raise InvalidError(f"a report may have at most {_MOST_REPORT_BYTES >> 20} MiB")

    async def _write(self, session: _Session, context: Context) -> None:
        await session.relay.accepted()
        await session.relay.take_turn()
        while True:
            await session.outbox.wake.wait()
            session.outbox.wake.clear()
            for part in session.outbox.drain():
                await _send(session, context, pb.ConnectResponse(orders=part), self._clock)

    async def _ask(self, session: _Session, context: Context) -> None:
        await session.relay.accepted()
        while True:
            question = await session.queries.next_question()
            await _send(session, context, pb.ConnectResponse(question=question), self._clock)

    async def _renew(self, session: _Session, context: Context) -> None:
        await session.relay.accepted()
        while (pause := self._agent_credentials.renewal_in(session.credential)) is not None:
            await self._clock.sleep(pause)
            self._agent_credentials.check_agent(session.credential)
            session.credential = renewed = self._agent_credentials.renewed(session.credential)
            await _send(session, context, pb.ConnectResponse(credential=renewed), self._clock)
        await asyncio.Future()  # The first task to return ends the stream.

    def _note_shown(self, session: _Session, credential: str) -> None:
        if self._agent_credentials.check_agent(credential) != session.cluster:
            raise AuthError(f"that credential doesn't speak for {session.cluster}")
        if not session.shown or self._agent_credentials.is_later(credential, session.shown):
            session.shown = credential
            session.showed.set()

    async def _end_earlier(self, session: _Session) -> None:
        """A task of its own, so that reports don't wait for etcd."""
        while True:
            await session.showed.wait()
            session.showed.clear()
            try:
                await self._agent_credentials.end_earlier(session.shown)
            except UnavailableError:
                session.showed.set()
                await self._clock.sleep(1)

    async def _echo(self, session: _Session, context: Context) -> None:
        """A task of its own, so that an echo waits for one part of a resync at most."""
        await session.relay.accepted()
        while True:
            await session.beaten.wait()
            session.beaten.clear()
            echo = pb.Heartbeat(sequence=session.beat)
            if session.silence > _SILENCE_SECONDS:
                echo.pause_seconds = session.silence / _BEATS_OF_SILENCE
            echo.renews_lease = await session.relay.heartbeat()
            await _send(session, context, pb.ConnectResponse(heartbeat=echo), self._clock)


async def _send(
    session: _Session, context: Context, response: pb.ConnectResponse, clock: Clock
) -> None:
    async with session.writing, clock.timeout(session.silence):
        await context.write(response)
