"""Checks and audits each session, and relays it between the client and the agent."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress

from hyperfed.errors import InvalidError, NotFoundError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.sessions import check_action
from hyperfed.shortening import shortened
from hyperfed.v1 import session_pb2 as pb
from hyperfed.v1 import session_pb2_grpc as pb_grpc
from hyperfed.v1.inquiry_pb2 import Question, SessionQuestion
from hyperfed_services.access.audit import AuditLog
from hyperfed_services.access.roles import Role, current_caller
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.api.session_input import reading_input
from hyperfed_services.api.views import Views
from hyperfed_services.gateway.queries import Inputs
from hyperfed_services.rpc import Context
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.sessions.pod_choice import PodChooser, attempt_of, created_children
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind

MOST_OF_ONE_CALLER = 64
MOST_OPEN = 512
_START_SECONDS = 10


class Sessions(pb_grpc.SessionServiceServicer):
    def __init__(
        self,
        listers: Listers,
        views: Views,
        proxy: AgentProxy,
        audit: AuditLog | None,
        clock: Clock,
    ) -> None:
        self._listers, self._proxy, self._audit, self._clock = listers, proxy, audit, clock
        self._chooser = PodChooser(listers, views, proxy, clock)
        self._open = Counter[str]()

    async def FindPod(self, request: pb.FindPodRequest, context: Context) -> pb.FindPodResponse:
        try:
            return await self._chooser.choose(request)
        except UnavailableError as error:
            # As a status, it would read as if the hub were away.
            return pb.FindPodResponse(trouble=str(error))

    async def OpenSession(  # type: ignore[override]  # grpc.aio also takes writes to the context
        self, request_iterator: AsyncIterator[pb.OpenSessionRequest], context: Context
    ) -> None:
        start = await self._read_start(request_iterator)
        target, action = start.target, start.action
        current_caller().require(Role.SUBMITTER, target.namespace, "open a session in a pod")
        check_action(action)
        question = self._question(target, action)
        with self._counted():
            async with reading_input(request_iterator) as inputs:
                end = await self._audited(start, question, inputs, context)
                await context.write(pb.OpenSessionResponse(output=pb.SessionOutput(end=end)))

    async def _read_start(self, requests: AsyncIterator[pb.OpenSessionRequest]) -> pb.SessionStart:
        with suppress(TimeoutError):
            async with self._clock.timeout(_START_SECONDS):
                if (first := await anext(requests, None)) and first.HasField("start"):
                    return first.start
        raise InvalidError("a session begins with `start`")

    def _question(self, target: pb.PodContainer, action: pb.SessionAction) -> Question:
        if not all(0 < len(name) <= 253 for name in (target.pod, target.container)):
            raise InvalidError("a session needs the names of a pod and a container")
        kind = find_kind(target.kind, self._listers)
        job = find(self._listers, kind, (target.namespace, target.name))
        for child in created_children(self._listers, job):
            if (child.name, child.cluster) == (target.child, target.cluster):
                question = SessionQuestion(
                    id=attempt_of(job, child),
                    pod=target.pod,
                    container=target.container,
                    action=action,
                )
                return Question(session=question)
        raise NotFoundError(f"pod {target.pod} of {kind.key}/{target.name} no longer runs")

    @contextmanager
    def _counted(self) -> Iterator[None]:
        caller = current_caller().name
        if self._open[caller] >= MOST_OF_ONE_CALLER:
            raise UnavailableError(f"{caller} has {MOST_OF_ONE_CALLER} sessions open already")
        if self._open.total() >= MOST_OPEN:
            raise UnavailableError(f"it has {MOST_OPEN} sessions open already")
        self._open[caller] += 1
        try:
            yield
        finally:
            self._open -= Counter([caller])

    async def _audited(
        self, start: pb.SessionStart, question: Question, inputs: Inputs, context: Context
    ) -> pb.SessionEnd:
        verb, details = _audit_entry(start)
        outcome = "unknown"
        try:
            if self._audit:
                await self._audit.announce([(verb, details)])
            end = await self._relay(start.target.cluster, question, inputs, context)
            outcome = "failed" if end.trouble else "done"
            details |= {"reason": end.trouble} if end.trouble else {}
            details |= {"exitCode": end.exit_code} if end.HasField("exit_code") else {}
            return end
        finally:
            if self._audit:
                self._audit.record(verb, outcome, details)

    async def _relay(
        self, cluster: str, question: Question, inputs: Inputs, context: Context
    ) -> pb.SessionEnd:
        trouble = f"the agent of {cluster} broke off the session"
        try:
            async with aclosing(self._proxy.ask(cluster, question, inputs)) as answers:
                async for answer in answers:
                    if answer.session.HasField("end"):
                        end = answer.session.end
                        end.trouble = shortened(end.trouble, 500)
                        return end
                    await context.write(pb.OpenSessionResponse(output=answer.session))
        except UnavailableError as error:
            trouble = str(error)
        return pb.SessionEnd(trouble=trouble)


def _audit_entry(start: pb.SessionStart) -> tuple[str, Json]:
    fields = ("kind", "namespace", "name", "cluster", "pod", "container")
    details: Json = {field: getattr(start.target, field) for field in fields}
    if start.action.port:
        return "port-forward", details | {"port": start.action.port}
    return "exec", details | {"command": list(start.action.command)}
