"""Merges the logs of a workload's attempts, from their clusters' agents and from the store."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import islice

from hyperfed.errors import InvalidError, NotFoundError, UnavailableError
from hyperfed.logs import MOST_POSITIONS, note_position
from hyperfed.shortening import LONGEST_MESSAGE
from hyperfed.v1 import logs_pb2 as pb
from hyperfed.v1 import logs_pb2_grpc as pb_grpc
from hyperfed.v1.inquiry_pb2 import LogsQuestion, Question
from hyperfed.v1.leader_pb2 import KeepTasksRequest
from hyperfed_hub.arrays.removal import MOST_AWAITED
from hyperfed_hub.model.reports import AttemptId
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.gateway.failures import identity
from hyperfed_services.logs.saved import Name, SavedReading, name_of
from hyperfed_services.logs.scope import Run, Scope
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.saved_logs.store import LogStore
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
        self,
        listers: Listers,
        proxy: AgentProxy,
        leaders: LeaderClient,
        saved: LogStore | None,
        clock: Clock,
    ) -> None:
        self._saved, self._clock = saved, clock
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
        reading = _Reading(self._listers, self._proxy, self._saved, scope, request, self._clock)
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
        store: LogStore | None,
        scope: Scope,
        request: pb.LogsRequest,
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._listers, self._proxy, self._scope = listers, proxy, scope
        self._request, self._choice = request, request.choice
        self._positions = dict(request.choice.positions)
        self._saves = store is not None
        self._saved = SavedReading(store, proxy, scope, request, self._positions, clock)
        self._gaps: list[tuple[Run, str]] = []
        """They wait until it is known whether saved logs fill them."""
        self._responses: asyncio.Queue[pb.LogsResponse] = asyncio.Queue(1)
        self._started: set[AttemptId] = set()
        self._pumps: dict[asyncio.Task[None], Run] = {}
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
        if not request.previous:
            async with aclosing(self._read_all()) as responses:
                async for response in responses:
                    yield response
        failures = scope.failures()
        wanted = failures if request.previous or request.attempt else self._latest(failures)
        for response in (*self._kept(wanted), *self._settled_gaps(())):
            yield response
        if not (self._fitted or self._saved.fitted or wanted):
            self._refuse_mismatch()
            yield pb.LogsResponse(note=self._why_nothing(bool(failures)))

    async def _read_all(self) -> AsyncGenerator[pb.LogsResponse]:
        """Attempts that are gone come first, and last the pods that went from the others."""
        async with aclosing(self._saved.read(self._unstarted)) as responses:
            async for response in responses:
                yield response
        for run in self._scope.runs():
            self._started.add(run.id)
            try:
                async with aclosing(self._ask(run, self._choice)) as responses:
                    async for response in responses:
                        yield response
            except UnavailableError as error:
                self._gaps.append((run, str(error)))
            self._saved.look_again(run.owner)
        async with aclosing(self._saved.read(tuple)) as responses:
            async for response in responses:
                yield response

    def _unstarted(self) -> set[Name]:
        runs = self._scope.runs(starting=True)
        return {name_of(run.origin) for run in runs if run.id not in self._started}

    def _is_saved(self, run: Run) -> bool:
        now = self._scope.current(run)
        return not (now and now.running) and bool(self._saved.sources(run.owner, run.origin))

    def _settled_gaps(self, busy: Collection[Name]) -> Iterator[pb.LogsResponse]:
        gaps, self._gaps = self._gaps, []
        for run, cause in gaps:
            if name_of(run.origin) in busy:
                self._gaps.append((run, cause))
            elif not self._is_saved(run):
                yield pb.LogsResponse(origin=run.origin, gap=f"{run.origin.child}: {cause}")

    def _latest(self, failures: list[pb.Failure]) -> list[pb.Failure]:
        """Leaves out the failures of children that have run again since."""
        known = [*(name_of(failure.origin) for failure in failures), *self._saved.latest.items()]
        latest = dict(sorted(known)).items()
        return [failure for failure in failures if name_of(failure.origin) in latest]

    def _why_nothing(self, has_failures: bool) -> str:
        title, request = self._scope.title, self._request
        if request.previous:
            return f"no failure is kept for this choice of {title}"
        if request.attempt or self._saved.latest.keys() - {n for n, _ in self._saved.present}:
            why = f"no log is saved for this choice of {title}"
        else:
            why = f"{title} has no pods {'left' if self._scope.over else 'yet'}"
        if not self._saves and (request.attempt or self._scope.over):
            why += "; this hub saves no logs, which takes --bundle-store and a --log-quota"
        return why + "; earlier attempts have left their last lines" * has_failures

    def _mismatch(self) -> str:
        some = "; ".join(list(self._mismatches.values())[:3])
        return f"no container of {self._scope.title} fits the choice: {some}"

    def _refuse_mismatch(self) -> None:
        if self._mismatches and not (self._fitted or self._saved.fitted or self._sent):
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
            for task in self._pumps:
                task.cancel()
            await asyncio.gather(*self._pumps, return_exceptions=True)
        self._refuse_mismatch()
        if scope.deleted:
            yield pb.LogsResponse(note=f"{scope.title} was deleted")

    async def _merge(self, tailed: set[AttemptId]) -> AsyncGenerator[pb.LogsResponse]:
        scope, revision, warned = self._scope, -1, False
        while True:
            if revision != self._listers.revision:
                revision = self._listers.revision
                runs, failures, over = scope.runs(), scope.failures(), scope.over
            busy = self._start_pumps(runs, tailed)
            if not self._responses.empty():
                yield self._responses.get_nowait()
            if (over and not busy) or self._clock.monotonic() >= self._saved.due_at:
                async with aclosing(self._catch_up(busy, failures)) as responses:
                    async for response in responses:
                        yield response
            if over and not busy:
                return
            if runs and not (warned or self._fitted) and len(self._mismatches) >= len(runs):
                warned = True
                yield pb.LogsResponse(note=f"so far, {self._mismatch()}")
            look_at = self._clock.monotonic() + _LOOK_SECONDS + (len(runs) + len(failures)) / 1000
            while next_response := await self._next(look_at):
                yield next_response

    async def _catch_up(
        self, busy: set[Name], failures: list[pb.Failure]
    ) -> AsyncGenerator[pb.LogsResponse]:
        """Yields what the hub has of the attempts that can no longer bring the same lines live."""
        async with aclosing(self._saved.read(lambda: busy | self._unstarted())) as responses:
            async for response in responses:
                yield response
        if not self._request.attempt:
            failures = [each for each in failures if self._saved.is_chosen(name_of(each.origin))]
        settled = (each for each in failures if name_of(each.origin) not in busy)
        for response in (*self._kept(settled), *self._settled_gaps(busy)):
            yield response

    def _start_pumps(self, runs: list[Run], tailed: set[AttemptId]) -> set[Name]:
        """Returns the attempts that are being read, or have yet to be."""
        pumps = self._pumps
        for task in list(filter(asyncio.Task.done, pumps)):
            self._saved.look_again(pumps.pop(task).owner)
            task.result()
        # An array has far more tasks in all than at any one time.
        for id_ in [id_ for id_ in self._read if id_.uid not in self._listers.workloads]:
            self._read.remove(id_)
            self._started.remove(id_)
            self._sources.pop(id_, None)
        new = [run for run in runs if run.id not in self._started]
        room = max(MOST_FOLLOWED - len(pumps), 0)
        leaving = (run for run in new[room:] if run.leaving)
        spare = max(MOST_FOLLOWED + _MOST_LEAVING - len(pumps) - room, 0)
        for run in (*new[:room], *islice(leaving, spare)):
            self._started.add(run.id)
            pumps[asyncio.create_task(self._pump(run, run.id in tailed), name="logs")] = run
        return {name_of(run.origin) for run in (*pumps.values(), *new)}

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
                if self._scope.over or not self._scope.current(run) or self._is_saved(run):
                    self._gaps.append((run, str(error)))
                    return
                if not warned:
                    note = f"{run.origin.child}: {error}; trying again"
                    await self._responses.put(pb.LogsResponse(origin=run.origin, note=note))
                warned = True
            await self._clock.sleep(_RETRY_SECONDS)

    async def _ask(self, run: Run, choice: pb.LogChoice) -> AsyncGenerator[pb.LogsResponse]:
        question = LogsQuestion(id=attempt_message(run.id), choice=choice)
        sources = self._sources.setdefault(run.id, self._saved.sources(run.owner, run.origin))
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
                        self._saved.note_live(run.origin, part.lines)
                        sources.add(part.lines.source)
                        yield pb.LogsResponse(origin=run.origin, lines=part.lines)
                    case "note":
                        yield pb.LogsResponse(origin=run.origin, note=f"{child}: {part.note}")
                    case "gap":
                        self._gaps.append((run, part.gap[:LONGEST_MESSAGE]))
                    case "misfit":
                        self._mismatches[run.id] = f"{child} has {part.misfit[:1000]}"
                    case "fitting":
                        self._fitted = True
        self._read.add(run.id)

    def _kept(self, failures: Iterable[pb.Failure]) -> Iterator[pb.LogsResponse]:
        """Yields the stored failures of containers whose log wasn't read."""
        choice = self._choice
        for failure in failures:
            lines, origin = failure.lines, failure.origin
            mark = f"{lines.source}#{failure.restarts}"
            if {lines.source, mark} & self._positions.keys():
                self._seen_live.add(identity(failure))
            if identity(failure) in self._sent or identity(failure) in self._seen_live:
                continue
            self._sent.add(identity(failure))
            self._saved.note_failed(lines.source)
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
