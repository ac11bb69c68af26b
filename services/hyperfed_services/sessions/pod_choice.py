"""Finds the pod that a user means. The hub knows a job's children, and their agents the pods."""

from collections.abc import Iterator
from contextlib import aclosing

from hyperfed import summaries
from hyperfed.errors import ForbiddenError, InvalidError, NotFoundError, UnavailableError
from hyperfed.kinds.reading import parts_of
from hyperfed.registry import JOBFLOW
from hyperfed.resources import Status
from hyperfed.sessions import POD_WORDS
from hyperfed.shortening import shortened
from hyperfed.v1 import session_pb2 as pb
from hyperfed.v1.inquiry_pb2 import PodChoiceAnswer, PodChoiceQuestion, Question
from hyperfed.v1.member_pb2 import AttemptId
from hyperfed_hub.model.records import Child, Stage
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.api.views import Views
from hyperfed_services.controllers.flows.storage import latest_jobs
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind

_LEADING_TASKS = ("master", "chief", "launcher", "leader", "head")
_ANSWER_SECONDS = 10
_NAME_LENGTH = 253


def attempt_of(job: Stored, child: Child) -> AttemptId:
    return AttemptId(workload_uid=job.uid, child=child.key, attempt=child.attempt)


def created_children(listers: Listers, job: Stored) -> list[Child]:
    """The job's children that members have now, in the order of their ranks."""
    placement = listers.placements.get(job.uid)
    if not (placement and job.workload):
        return []
    groups = {name: position for position, name in enumerate(job.workload.groups)}

    def rank(child: Child) -> tuple[bool, int, int]:
        meeting = child.seat and child.seat.meeting
        hosts = bool(meeting and meeting.child == child.key)
        return not hosts, groups.get(child.group, len(groups)), child.index

    return sorted((c for c in placement.children.values() if c.stage is Stage.CREATED), key=rank)


def _tasks(child: Child) -> list[str]:
    """The child's tasks, with its leading one in front."""
    meeting = child.seat and child.seat.meeting
    leading = (meeting.task,) if meeting else _LEADING_TASKS
    names = (part.name for part in parts_of(child.template.manifest))
    return sorted(names, key=lambda name: name not in leading)


class PodChooser:
    def __init__(self, listers: Listers, views: Views, proxy: AgentProxy, clock: Clock) -> None:
        self._listers, self._views, self._proxy, self._clock = listers, views, proxy, clock

    async def choose(self, request: pb.FindPodRequest) -> pb.FindPodResponse:
        namespace, name = request.namespace or "default", request.name
        if max(map(len, (name, request.task, request.pod, request.container))) > _NAME_LENGTH:
            raise InvalidError(f"a name has at most {_NAME_LENGTH} characters")
        if request.kind in POD_WORDS:
            if request.pod not in ("", name):
                raise InvalidError(f"choose one pod, not both {name} and {request.pod}")
            request.pod = name
            if found := await self._among(list(self._owners(namespace, name)), request):
                return found
            raise NotFoundError(f"there is no job or pod {name} in namespace {namespace[:63]}")
        root = find(self._listers, find_kind(request.kind, self._listers), (namespace, name))
        jobs, title = self._jobs(root), f"{root.kind.key}/{name}"
        if found := await self._among(jobs, request):
            return found
        children = [child for job in jobs for child in created_children(self._listers, job)]
        if children and request.pod:
            raise NotFoundError(f"{title} has no pod {request.pod}; `get pods` lists them")
        if children and request.task:
            tasks = summaries.listed(list(dict.fromkeys(t for c in children for t in _tasks(c))))
            raise NotFoundError(f"{title} has no pod of task {request.task}; it has {tasks}")
        details = await self._views.describe([root])
        status = Status.model_validate(self._views.full(root, details)["status"])
        state = ": ".join(filter(None, (status.phase, summaries.message(status))))
        raise NotFoundError(f"{title} has no running pod; it is {state}")

    def _jobs(self, root: Stored) -> list[Stored]:
        title = f"{root.kind.key}/{root.name[1]}"
        if root.array:
            raise InvalidError(f"{title} is an array; name a task, as {root.name[1]}_INDEX")
        if root.workload:
            return [root]
        if root.kind is not JOBFLOW:
            raise InvalidError(f"{title} is no workload, so it has no pods")
        return latest_jobs(self._listers, root)

    def _owners(self, namespace: str, pod: str) -> Iterator[Stored]:
        """The jobs that a pod may belong to. Every operator begins its name with the job's."""
        words = pod.split("-")
        for count in range(len(words), 0, -1):
            name = namespace, "-".join(words[:count])
            for kind, objects in self._listers.objects.items():
                if kind.workload and (job := objects.get(name)):
                    yield job

    async def _among(
        self, jobs: list[Stored], request: pb.FindPodRequest
    ) -> pb.FindPodResponse | None:
        children = [(job, c) for job in jobs for c in created_children(self._listers, job)]
        if task := request.task:
            children = [(j, c) for j, c in children if {task, task.lower()} & {*_tasks(c)}]
        if request.pod:
            children = [(j, c) for j, c in children if request.pod.startswith(f"{c.name}-")] or [
                (j, c) for j, c in children if c.name == j.name[1]
            ]
        for position, (job, child) in enumerate(children):
            answer = await self._ask(job, child, request)
            if answer.refusal:
                raise ForbiddenError(f"cluster {child.cluster}: {shortened(answer.refusal, 500)}")
            if answer.obstacle:
                raise NotFoundError(shortened(answer.obstacle, 500))
            if answer.pod:
                found = pb.PodContainer(
                    kind=job.kind.key,
                    namespace=job.name[0],
                    name=job.name[1],
                    child=child.name,
                    cluster=child.cluster,
                    pod=answer.pod,
                    container=answer.container,
                )
                others = position + 1 < len(children) and not request.pod
                return pb.FindPodResponse(found=found, several=answer.several or others)
        return None

    async def _ask(self, job: Stored, child: Child, request: pb.FindPodRequest) -> PodChoiceAnswer:
        question = PodChoiceQuestion(
            id=attempt_of(job, child),
            task=request.task,
            pod=request.pod,
            container=request.container,
            task_order=_tasks(child),
        )
        answers = self._proxy.ask(child.cluster, Question(pod_choice=question))
        try:
            async with self._clock.timeout(_ANSWER_SECONDS), aclosing(answers):
                async for answer in answers:
                    return answer.pod_choice
        except TimeoutError:
            raise UnavailableError(f"the agent of {child.cluster} didn't answer in time") from None
        return PodChoiceAnswer()
