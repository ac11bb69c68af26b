"""Resolves a request for logs to the attempts and stored failures that it covers."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from hyperfed.arrays.tasks import task_of
from hyperfed.errors import InvalidError, NotFoundError
from hyperfed.kinds.reading import parts_of
from hyperfed.registry import HYPERJOB, JOBFLOW, TRAINJOB
from hyperfed.v1.logs_pb2 import Failure, LogOrigin, LogsRequest
from hyperfed_hub.model.records import Child, Stage
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.model.text import counted
from hyperfed_services.controllers.arrays.storage import array_record
from hyperfed_services.controllers.flows.storage import flow_record, step_record
from hyperfed_services.gateway.failures import failures_of, identity
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind, task_job

_MOST_FAILING_TASKS = 10


class Run(NamedTuple):
    """An attempt that a member has."""

    id: AttemptId
    origin: LogOrigin
    leaving: bool = False
    """It is of an array's task that has ended, so its pods are soon removed."""


class Scope:
    def __init__(self, listers: Listers, request: LogsRequest) -> None:
        self._listers, self._request = listers, request
        kind = find_kind(request.kind, listers)
        if not kind.runs:
            raise InvalidError(f"a {kind.key} is no workload, so it has no logs")
        if not request.name:
            raise InvalidError(f"the name of the {kind.key} is missing")
        self._root = find(listers, kind, (request.namespace or "default", request.name))
        self.uid, self.title = self._root.uid, f"{kind.key}/{request.name}"
        if request.uid not in ("", self.uid):
            raise NotFoundError(f"{self.title} was deleted")
        self._check()

    def _check(self) -> None:
        request, workload = self._request, self._root.workload
        if request.HasField("index"):
            if not (array := self._root.array):
                raise InvalidError(f"{self.title} is no array, so it has no indexes")
            if request.index not in array.indexes:
                known = array.indexes.text(60)
                raise NotFoundError(f"{self.title} has no index {request.index}; it has {known}")
        if not workload:
            self._require("step", request.step, self._steps())
            return
        if request.step:
            raise InvalidError(f"{self.title} is no flow, so it has no steps")
        placement = self._listers.placements.get(self.uid)
        children = [child.name for child in placement.children.values()] if placement else []
        # Until it is placed, the hub may have yet to decide on the children.
        undecided = tuple(group.prefix for group in workload.groups.values() if group.open)
        if children and not request.child.startswith(undecided):
            self._require("child", request.child, [*filter(None, workload.groups), *children])
        tasks, choice = list(self._tasks()), request.choice
        # Kubeflow's manifests spell a role with capitals, and its pods without.
        if choice.task not in tasks and choice.task.lower() in tasks:
            choice.task = choice.task.lower()
        self._require("task", choice.task, tasks)

    def _tasks(self) -> dict[str, int]:
        tasks: dict[str, int] = {}
        groups = self._root.workload.groups.values() if self._root.workload else ()
        templates = [group.template for group in groups]
        # A TrainJob's tasks are known only once it has a cluster.
        if self._root.kind is TRAINJOB and (placement := self._listers.placements.get(self.uid)):
            templates = [child.template for child in placement.children.values()] or templates
        for template in templates:
            for part in parts_of(template.manifest):
                tasks[part.name] = part.pods
        return tasks

    def _require(self, what: str, name: str, known: list[str]) -> None:
        if name and name not in known:
            shown = ", ".join(known[:10]) + (" and more" if len(known) > 10 else "")
            raise NotFoundError(f"{self.title} has no {what} {name[:253]}; it has {shown}")

    def _steps(self) -> list[str]:
        return [step["name"] for step in self._root.object["spec"].get("flows") or ()]

    @property
    def several(self) -> bool:
        choice, workload = self._request.choice, self._root.workload
        if choice.all_containers or (self._request.previous and not choice.pod):
            return True
        if self._root.array and not self._request.HasField("index"):
            return not choice.pod
        lone = workload and workload.kind is not HYPERJOB and sum(self._tasks().values()) == 1
        placement = self._listers.placements.get(self.uid)
        copied = placement is not None and len(placement.children) > 1
        return copied if lone else not choice.pod

    @property
    def deleted(self) -> bool:
        now = self._listers.objects[self._root.kind].get(self._root.name)
        return not (now and now.uid == self.uid)

    @property
    def over(self) -> bool:
        """Whether no further attempt can come."""
        listers, request = self._listers, self._request
        if self.deleted:
            return True
        if self._root.kind is JOBFLOW:
            flow = flow_record(listers, self.uid)
            step = step_record(listers, self.uid, request.step).in_run(flow.run)
            return bool(flow.outcome) or step.state.ended
        if self._root.array:
            record = array_record(listers, self.uid)
            ended = record.succeeded | record.failed
            return bool(record.outcome) or (request.HasField("index") and request.index in ended)
        if not (placement := listers.placements.get(self.uid)):
            return False
        chosen = [child for child in placement.children.values() if self._covers(child)]
        done = (child.end or child.attempt > request.attempt > 0 for child in chosen)
        narrowed = request.child or request.attempt
        return bool(placement.outcome or (narrowed and chosen and all(done)))

    @property
    def has_array_tasks(self) -> bool:
        return bool(self._root.array or self._root.array_task)

    @property
    def removed(self) -> str:
        """Says how many of an array's tasks can no longer be read, if any."""
        if not self._root.array or self._request.HasField("index"):
            return ""
        record = array_record(self._listers, self.uid)
        kept = len(self._task_jobs()) - len(record.active)
        gone = len(record.succeeded) + len(record.failed) - kept
        return f"the pods of {counted(gone, 'task')} that ended earlier are gone" * (gone > 0)

    def _task_jobs(self) -> list[Stored]:
        """The jobs of an array's present run, by index."""
        listers, request = self._listers, self._request
        if request.HasField("index"):
            return list(filter(None, [task_job(listers, self._root, request.index)]))
        run, jobs = array_record(listers, self.uid).run, listers.tasks.get(self.uid, {}).values()
        found = {t.number: job for job in jobs if (t := job.array_task) and t.run == run}
        return [found[index] for index in sorted(found)]

    def _covers(self, child: Child) -> bool:
        return self._request.child in ("", child.name, child.group)

    def _workloads(self) -> Iterator[tuple[str, Stored]]:
        if self._root.array:
            yield from (("", job) for job in self._task_jobs())
            return
        if self._root.workload:
            yield "", self._root
            return
        step = self._request.step
        for each in [step] if step else self._steps():
            launch = step_record(self._listers, self.uid, each).latest
            if job := launch and self._listers.workloads.get(launch.uid):
                yield each, job

    def runs(self) -> list[Run]:
        return [run for step, job in self._workloads() for run in self._runs_of(job, step)]

    def leaving_runs(self) -> list[Run]:
        jobs = (job for _, job in self._workloads() if self._is_leaving(job))
        return [run for job in jobs for run in self._runs_of(job)]

    def still_has(self, run: Run) -> bool:
        job = self._listers.workloads.get(run.id.uid)
        return job is not None and any(now.id == run.id for now in self._runs_of(job))

    def _is_leaving(self, job: Stored) -> bool:
        placement = self._listers.placements.get(job.uid)
        return bool(placement and placement.outcome and job.array_task)

    def _runs_of(self, job: Stored, step: str = "") -> Iterator[Run]:
        placement = self._listers.placements.get(job.uid)
        for child in placement.children.values() if placement else ():
            remains = child.end and child.ran and child.cluster and not child.expired
            wanted = self._covers(child) and self._request.attempt in (0, child.attempt)
            if wanted and (child.stage is Stage.CREATED or remains):
                origin = LogOrigin(
                    step=step, child=child.name, attempt=child.attempt, cluster=child.cluster
                )
                if job.array_task:
                    origin.index = job.array_task.number
                id_ = AttemptId(job.uid, child.key, child.attempt)
                yield Run(id_, origin, self._is_leaving(job))

    def failures(self) -> list[Failure]:
        """The earliest first, of any attempt unless one was asked for."""
        request, choice, found = self._request, self._request.choice, []
        for name, failure in self._array_failures() if self._root.array else self._own_failures():
            origin, lines = failure.origin, failure.lines
            group = origin.child.removeprefix(f"{name}-").rpartition("-")[0]
            if (
                request.child in ("", origin.child, group)
                and request.attempt in (0, origin.attempt)
                and choice.task in ("", lines.task)
                and choice.pod in ("", lines.pod)
                and choice.container in ("", lines.container)
            ):
                found.append(failure)
        return sorted(found, key=lambda failure: (failure.finished_at, failure.seen_at))

    def _own_failures(self) -> Iterator[tuple[str, Failure]]:
        """Each comes after the name of its workload."""
        jobs = (pair for pair in self._workloads() if pair[1].uid in self._listers.failures)
        for step, job in islice(jobs, _MOST_FAILING_TASKS if self._root.array else None):
            for failure in failures_of(self._listers, job.uid):
                failure.origin.step = step
                if job.array_task:
                    failure.origin.index = job.array_task.number
                yield job.name[1], failure

    def _array_failures(self) -> list[tuple[str, Failure]]:
        """Those of a few tasks that have a job, and the array's copies of those that failed."""
        request, run = self._request, array_record(self._listers, self.uid).run
        copies = (
            (task_of(self._root.object, run, failure.origin.index).name, failure)
            for failure in failures_of(self._listers, self.uid)
            if failure.origin.index == request.index or not request.HasField("index")
        )
        return list({identity(pair[1]): pair for pair in (*copies, *self._own_failures())}.values())
