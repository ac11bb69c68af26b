"""Runs the core: gives it the time, stores its journal records and sends its requests."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed.telemetry import metrics, tracing
from hyperfed.v1.gateway_pb2 import Report
from hyperfed_agent import expressions
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.model import Attempt, Job, Pod, Record, Ref
from hyperfed_agent.core.requests import Reply, Request
from hyperfed_agent.core.resources import POD
from hyperfed_agent.core.workdirs.work import Work
from hyperfed_agent.core.workqueue import Call
from hyperfed_agent.election.election import Election
from hyperfed_agent.journal.local import Journal
from hyperfed_agent.journal.shared import SharedJournal
from hyperfed_agent.paths import path_of
from hyperfed_agent.prober import probe_pods
from hyperfed_agent.telemetry import observed

log = logging.getLogger(__name__)

_QUIET = ("get", "list", "dry-run", "probe")
HOLD_SECONDS = 2
_CREATION_SECONDS = 0.15
_BURST_SECONDS = 0.02
"""While several writes are under way, their replies and events share a step."""


class Driver:
    """The loop around the core. Call `wake` after passing the core an event."""

    def __init__(
        self, core: Core, journal: Journal, client: KubeClient, election: Election
    ) -> None:
        self._election = election
        self._pace = core.heartbeat_seconds
        self.heartbeat_wanted = asyncio.Event()
        """Set when the core needs more frequent heartbeats."""
        self.kind_wanted = asyncio.Event()
        """Set when the core needs a kind that isn't watched yet."""
        self.plurals: dict[Ref, str] = {}
        self.before_deleting: Callable[[Call], Awaitable[None]] | None = None
        """Awaited before each delete, for at most `HOLD_SECONDS`."""
        self.deliver: Callable[[Work], None] = lambda _: None
        self.shared_journal: SharedJournal | None = None
        self.core = core
        self._journal = journal
        self._client = client
        self._woken = asyncio.Event()
        self._wanted: asyncio.Future[list[Report]] | None = None
        self._writing = 0
        self._report_due: float | None = None
        # The journal needs times that outlast a restart, and timers need ones that never jump.
        self.epoch = time.time() - time.monotonic()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._woken.clear()
                step = self.core.step(self.now())
                if step.records:
                    self._store(step.records)
                for call in step.calls:
                    tasks.create_task(self._carry_out(call))
                for job, pod in step.task_lookups:
                    tasks.create_task(self._look_up_task(job, pod))
                for work in step.deliveries:
                    self.deliver(work)
                if step.wants_kind:
                    self.kind_wanted.set()
                self._report_if_wanted()
                pace, self._pace = self._pace, self.core.heartbeat_seconds
                if self._pace < pace:
                    self.heartbeat_wanted.set()
                times = [at for at in (step.wake_at, self._report_due) if at is not None]
                pause = min(times) - self.now() if times else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
                if self._writing > 1:
                    await asyncio.sleep(_BURST_SECONDS)

    def _store(self, records: dict[Attempt, Record | None]) -> None:
        self._journal.write(records)
        if self.shared_journal:
            self.shared_journal.write(records)

    async def next_report(self) -> list[Report]:
        """Wait until there is something to report. Changes merge while nobody is waiting."""
        self._wanted = asyncio.get_running_loop().create_future()
        self.wake()
        return await self._wanted

    def _report_if_wanted(self) -> None:
        due, self._report_due = self._report_due or self.now() + _CREATION_SECONDS, None
        if not (self._wanted and not self._wanted.done() and self.core.has_report):
            return
        if self.now() < due and self.core.report_can_wait:
            self._report_due = due
        else:
            self._wanted.set_result(self.core.take_report())

    def now(self) -> float:
        return self.epoch + time.monotonic()

    async def _look_up_task(self, job: Job, pod: Pod) -> None:
        self.core.task_found(pod, await expressions.task_of(job, pod))
        self.wake()

    async def _carry_out(self, call: Call) -> None:
        writes = call.request.verb not in _QUIET
        self._writing += writes
        if call.request.verb == "delete" and self.before_deleting:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_SECONDS):
                    await self.before_deleting(call)
        if metrics.enabled() or tracing.enabled():
            reply = await observed(self._ask, call, self.core)
        else:
            reply = await self._ask(call.request)
        self._writing -= writes
        self.core.replied(call.lock, reply, self.now())
        self.wake()

    async def _ask(self, request: Request) -> Reply:
        try:
            body = await self._send_as_leader(request)
            reply = Reply(200, await expressions.with_state(request.ref.type, body))
        except KubeError as error:
            reply = Reply(error.status, error.details, error.reason, error.message)
        # Only the status is logged, since a message may quote a Secret.
        level = logging.DEBUG if request.verb in _QUIET else logging.INFO
        log.log(level, "%s %s: %s", request.verb, request.ref, reply.status or "no answer")
        return reply

    async def _send_as_leader(self, request: Request) -> Json:
        if request.verb == "delete" and self.shared_journal:
            await self.shared_journal.before_deleting(request.uid)
        if request.verb in ("get", "list", "probe"):
            return await self._send(request)
        if not self._election.writable_for:
            raise KubeError(503, "NotLeading", "the agent can't renew its Lease")
        # A request may hang before it leaves, and must not go out once another agent leads.
        sending = asyncio.ensure_future(self._send(request))
        try:
            while seconds := self._election.writable_for:
                if (await asyncio.wait([sending], timeout=seconds))[0]:
                    return sending.result()
        finally:
            sending.cancel()
        raise KubeError(0, "NotLeading", "no answer came while the agent's Lease lasted")

    async def _send(self, request: Request) -> Json:
        ref, plural = request.ref, self.plurals.get(request.ref.type)
        path = path_of(ref, plural)
        # A pod that is run dry may come from a user's kind, whose template has fields of its own.
        strict = ref.type != POD
        match request.verb:
            case "get" | "list":
                return await self._client.get(path, request.params)
            case "create" | "dry-run":
                collection = path_of(ref.at(ref.namespace), plural)
                dry = request.verb == "dry-run"
                return await self._client.create(collection, request.body, dry, strict=strict)
            case "replace":
                return await self._client.replace(path, request.body, strict=strict)
            case "patch":
                path += f"/{request.subresource}" if request.subresource else ""
                return await self._client.patch(
                    path, list(request.operations), "json", strict=strict
                )
            case "delete":
                return await self._client.delete(
                    path, request.uid, request.propagation, request.grace_seconds
                )
            case "probe":
                assert request.probe
                return await probe_pods(request.probe, request.body)
