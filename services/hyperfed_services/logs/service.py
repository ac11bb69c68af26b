"""Merges the logs of a workload's attempts, which it reads from their clusters' agents."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import islice

from hyperfed.errors import InvalidError, NotFoundError, UnavailableError
from hyperfed.logs import MOST_POSITIONS, note_position
from hyperfed.v1 import logs_pb2 as pb
from hyperfed.v1 import logs_pb2_grpc as pb_grpc
from hyperfed.v1.inquiry_pb2 import LogsQuestion, Question
from hyperfed.v1.leader_pb2 import KeepTasksRequest
from hyperfed_hub.arrays.removal import MOST_AWAITED
from hyperfed_hub.model.reports import AttemptId
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.gateway.failures import identity
from hyperfed_services.logs.scope import Run, Scope
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.listers import Listers
from hyperfed_services.wire.agent_messages import attempt_message

MOST_FOLLOWED = 64
_MOST_LEAVING = 16
"""So many more are read of an array's ended tasks, which can't wait for those that run."""
_KEEP_SECONDS = 2
_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 1


class Logs(pb_grpc.LogServiceServicer):
    """`read` and `failures` check no roles, so whoever serves them must."""

    def __init__(
        self, listers: Listers, proxy: AgentProxy, leaders: LeaderClient, clock: Clock
    ) -> None:
        self._clock = clock
        self._listers, self._proxy, self._leaders = listers, proxy, leaders

    async def Logs(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request: pb.LogsRequest, context: Context
    ) -> None:
        async with aclosing(self.read(request)) as responses:
            async for response in responses:
                await context.write(response)

    async def Failures(self, request: pb.FailuresRequest, context: Context) -> pb.FailuresResponse:
        return pb.FailuresResponse(failures=self.failures(request))

    def failures(self, request: pb.FailuresRequest) -> list[pb.Failure]:
        whole = pb.LogsRequest(kind=request.kind, namespace=request.namespace, name=request.name)
        return Scope(self._listers, whole).failures()

    async def read(self, request: pb.LogsRequest) -> AsyncGenerator[pb.LogsResponse]:
        """It reads from the agents only as fast as it is read itself."""
        choice = request.choice
        if choice.follow and request.previous:
            raise InvalidError("earlier failures can't be followed")
        if choice.container and choice.all_containers:
            raise InvalidError("choose one container or all of them, not both")
        if len(choice.positions) > MOST_POSITIONS:
            raise InvalidError(f"at most {MOST_POSITIONS:,} containers' logs can be resumed")
        scope = Scope(self._listers, request)
        yield pb.LogsResponse(uid=scope.uid, several=scope.several)
        if note := scope.removed:
            yield pb.LogsResponse(note=note)
        reading = _Reading(self._listers, self._proxy, scope, request, self._clock)
        keeping = asyncio.create_task(self._keep_tasks(scope, reading), name="keep-tasks")
        try:
            async with aclosing(reading.follow() if choice.follow else reading.once()) as responses:
                async for response in responses:
                    yield response
        finally:
            keeping.cancel()

    async def _keep_tasks(self, scope: Scope, reading: "_Reading") -> None:
        """Has an array keep its ended tasks until they are read, however slow the client is."""
        while scope.has_array_tasks:
            unread = (run.id.uid for run in scope.leaving_runs() if reading.lacks(run))
            if uids := list(islice(unread, MOST_AWAITED)):
                with suppress(UnavailableError):
                    request = KeepTasksRequest(uids=uids)
                    await self._leaders.call(fmt.CONTROLLER, "KeepTasks", request, _KEEP_SECONDS)
            await self._clock.sleep(_KEEP_SECONDS)


class _Reading:
    def __init__(
        self,
        listers: Listers,
        proxy: AgentProxy,
        scope: Scope,
        request: pb.LogsRequest,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._listers, self._proxy, self._scope = listers, proxy, scope
        self._request, self._choice = request, request.choice
        self._positions = dict(request.choice.positions)
        self._responses: asyncio.Queue[pb.LogsResponse] = asyncio.Queue(1)
        self._pumps: dict[AttemptId, asyncio.Task[None]] = {}
        self._sources: dict[AttemptId, set[str]] = {}
        """The containers that each attempt has sent lines of."""
        self._read: set[AttemptId] = set()
        self._fitted = False
        self._mismatches: dict[AttemptId, str] = {}
        self._sent: set[tuple[str, int]] = set()
        self._seen_live: set[tuple[str, int]] = set()

    def lacks(self, run: Run) -> bool:
        return run.id not in self._read

    async def once(self) -> AsyncGenerator[pb.LogsResponse]:
        scope, request = self._scope, self._request
        for run in [] if request.previous else scope.runs():
            try:
                async with aclosing(self._ask(run, self._choice)) as responses:
                    async for response in responses:
                        yield response
            except UnavailableError as error:
                yield _gap(run, error)
        failures = scope.failures()
        wanted = failures if request.previous or request.attempt else self._latest(failures)
        for response in self._kept(wanted):
            yield response
        if not (self._fitted or wanted):
            self._refuse_mismatch()
            yield pb.LogsResponse(note=self._why_nothing(bool(failures)))

    def _latest(self, failures: list[pb.Failure]) -> list[pb.Failure]:
        """Leaves out the failures of children that have run again since."""
        present = {run.origin.child: run.origin.attempt for run in self._scope.runs()}
        latest = {failure.origin.child: failure.origin.attempt for failure in failures} | present
        return [f for f in failures if f.origin.attempt == latest[f.origin.child]]

    def _why_nothing(self, has_failures: bool) -> str:
        title = self._scope.title
        if self._request.previous or self._request.attempt:
            return f"no failure is kept for this choice of {title}"
        hint = "; earlier attempts have left their last lines" if has_failures else ""
        return f"{title} has no pods {'left' if self._scope.over else 'yet'}{hint}"

    def _mismatch(self) -> str:
        some = "; ".join(list(self._mismatches.values())[:3])
        return f"no container of {self._scope.title} fits the choice: {some}"

    def _refuse_mismatch(self) -> None:
        if self._mismatches and not (self._fitted or self._sent):
            raise NotFoundError(self._mismatch())

    async def follow(self) -> AsyncGenerator[pb.LogsResponse]:
        scope = self._scope
        runs, failures = scope.runs(), scope.failures()
        wanted = failures if self._request.attempt else self._latest(failures)
        self._sent = set(map(identity, failures)) - set(map(identity, wanted))
        if not (runs or scope.over):
            yield pb.LogsResponse(note=f"waiting for {scope.title} to start")
        elif len(runs) > MOST_FOLLOWED:
            yield pb.LogsResponse(note=f"following {MOST_FOLLOWED} children; the others come later")
        try:
            async with aclosing(self._merge({run.id for run in runs})) as responses:
                async for response in responses:
                    yield response
        finally:
            for task in self._pumps.values():
                task.cancel()
            await asyncio.gather(*self._pumps.values(), return_exceptions=True)
        self._refuse_mismatch()
        if scope.deleted:
            yield pb.LogsResponse(note=f"{scope.title} was deleted")

    async def _merge(self, tailed: set[AttemptId]) -> AsyncGenerator[pb.LogsResponse]:
        scope, revision, warned = self._scope, -1, False
        while True:
            if revision != self._listers.revision:
                revision = self._listers.revision
                runs, failures, over = scope.runs(), scope.failures(), scope.over
            busy, drained = self._start_pumps(runs, tailed), self._responses.empty()
            # What is still being read may yet bring the same lines live.
            for response in self._kept(f for f in failures if _name(f.origin) not in busy):
                yield response
            if over and drained and not busy:
                return
            if runs and not (warned or self._fitted) and len(self._mismatches) >= len(runs):
                warned = True
                yield pb.LogsResponse(note=f"so far, {self._mismatch()}")
            look_at = self._clock.monotonic() + _LOOK_SECONDS + (len(runs) + len(failures)) / 1000
            while next_response := await self._next(look_at):
                yield next_response

    def _start_pumps(self, runs: list[Run], tailed: set[AttemptId]) -> set[str]:
        """Returns the names of the attempts that are being read, or have yet to be."""
        pumps = self._pumps
        for task in filter(asyncio.Task.done, pumps.values()):
            task.result()
        # An array has far more tasks in all than at any one time.
        for id_ in [id_ for id_ in self._read if id_.uid not in self._listers.workloads]:
            self._forget(id_)
        busy = {task.get_name() for task in pumps.values() if not task.done()}
        new = [run for run in runs if run.id not in pumps]
        room = max(MOST_FOLLOWED - len(busy), 0)
        leaving = (run for run in new[room:] if run.leaving)
        spare = max(MOST_FOLLOWED + _MOST_LEAVING - len(busy) - room, 0)
        for run in (*new[:room], *islice(leaving, spare)):
            pump = self._pump(run, run.id in tailed)
            pumps[run.id] = asyncio.create_task(pump, name=_name(run.origin))
        return busy | {_name(run.origin) for run in new}

    def _forget(self, id_: AttemptId) -> None:
        self._read.remove(id_)
        del self._pumps[id_]
        for source in self._sources.pop(id_, ()):
            self._positions.pop(source, None)

    async def _next(self, deadline: float) -> pb.LogsResponse | None:
        if (left := deadline - self._clock.monotonic()) > 0:
            with suppress(TimeoutError):
                async with self._clock.timeout(left):
                    return await self._responses.get()
        return None

    async def _pump(self, run: Run, tailed: bool) -> None:
        """Asks again after each loss of the agent, for as long as the attempt matters."""
        choice, warned = pb.LogChoice(), False
        choice.CopyFrom(self._choice)
        if run.origin.HasField("index") and not tailed:
            # They are those of earlier tasks, and may be many.
            choice.ClearField("positions")
        while True:
            if not tailed:
                choice.ClearField("tail")
            try:
                async with aclosing(self._ask(run, choice)) as responses:
                    async for response in responses:
                        tailed = warned = False
                        await self._responses.put(response)
                return
            except UnavailableError as error:
                if self._scope.over or not self._scope.still_has(run):
                    await self._responses.put(_gap(run, error))
                    return
                if not warned:
                    note = f"{run.origin.child}: {error}; trying again"
                    await self._responses.put(pb.LogsResponse(origin=run.origin, note=note))
                warned = True
            await self._clock.sleep(_RETRY_SECONDS)

    async def _ask(self, run: Run, choice: pb.LogChoice) -> AsyncGenerator[pb.LogsResponse]:
        question = LogsQuestion(id=attempt_message(run.id), choice=choice)
        sources = self._sources.setdefault(run.id, set())
        question.choice.positions.update(
            {s: self._positions[s] for s in sources & self._positions.keys()}
        )
        async with aclosing(
            self._proxy.ask(run.origin.cluster, Question(logs=question))
        ) as answers:
            async for answer in answers:
                part, child = answer.logs, run.origin.child
                match part.WhichOneof("message"):
                    case "lines":
                        note_position(self._positions, part.lines)
                        sources.add(part.lines.source)
                        yield pb.LogsResponse(origin=run.origin, lines=part.lines)
                    case "note":
                        yield pb.LogsResponse(origin=run.origin, note=f"{child}: {part.note}")
                    case "gap":
                        yield _gap(run, part.gap)
                    case "misfit":
                        self._mismatches[run.id] = f"{child} has {part.misfit[:1000]}"
                    case "fitting":
                        self._fitted = True
        self._read.add(run.id)

    def _kept(self, failures: Iterable[pb.Failure]) -> Iterator[pb.LogsResponse]:
        """Yields the stored failures of containers whose log wasn't read live."""
        choice = self._choice
        for failure in failures:
            lines, origin = failure.lines, failure.origin
            mark = f"{lines.source}#{failure.restarts}"
            if {lines.source, mark} & self._positions.keys():
                self._seen_live.add(identity(failure))
            if identity(failure) in self._sent or identity(failure) in self._seen_live:
                continue
            self._sent.add(identity(failure))
            if (
                choice.since_seconds
                and failure.finished_at < self._clock.now() - choice.since_seconds
            ):
                continue
            note = (
                f"container {lines.container} of pod {lines.pod} (attempt {origin.attempt}, in "
                f"{origin.cluster}) exited with code {failure.exit_code}"
            )
            tail = f"no last lines: {failure.trouble}" if failure.trouble else "its last lines:"
            yield pb.LogsResponse(origin=origin, note=f"{note}; {tail}")
            # The response has a copy. A follower looks at the same failure again.
            response = pb.LogsResponse(origin=origin, lines=lines, kept=True)
            if choice.HasField("tail"):
                whole = lines.text.split(b"\n")
                response.lines.text = b"\n".join(whole[max(len(whole) - 1 - choice.tail, 0) :])
            response.lines.source = mark
            yield response


def _name(origin: pb.LogOrigin) -> str:
    return f"{origin.child}/{origin.attempt}"


def _gap(run: Run, cause: object) -> pb.LogsResponse:
    return pb.LogsResponse(origin=run.origin, gap=f"{run.origin.child}: {cause}")
