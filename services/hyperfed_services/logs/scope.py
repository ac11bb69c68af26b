"""Resolves a request for logs to the attempts, saved logs and stored failures that it covers."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from hyperfed.arrays.tasks import split_short_name, task_of
from hyperfed.errors import InvalidError, NotFoundError
from hyperfed.kinds.reading import parts_of
from hyperfed.registry import HYPERJOB, JOBFLOW, TRAINJOB, VOLUME_CLAIM
from hyperfed.v1.inquiry_pb2 import SavedLog
from hyperfed.v1.logs_pb2 import Failure, LogLines, LogOrigin, LogsRequest
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import AttemptId
from hyperfed_services.controllers.arrays.storage import array_key, array_record
from hyperfed_services.controllers.flows.storage import flow_record, step_record
from hyperfed_services.gateway.failures import failures_of, identity
from hyperfed_services.saved_logs.entries import Entry
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import find, find_kind, task_job

_MOST_FAILING_TASKS = 10
_RECENT_SECONDS = 60


class Run(NamedTuple):
    """An attempt that a member has."""

    id: AttemptId
    origin: LogOrigin
    leaving: bool = False
    """It is of an array's task that has ended, so its pods are soon removed."""
    owner: str = ""
    """The UID under which its logs are saved."""
    running: bool = True
    """It has neither ended nor been withdrawn."""


class Owner(NamedTuple):
    """A workload or an array, under whose UID logs are saved."""

    uid: str
    version: int
    """It changes when pods may have gone."""
    clusters: Collection[str] = ()
    """Those whose agents may have logs that are yet to arrive."""
    step: str = ""
    children: Collection[str] = ()
    ended: Collection[tuple[str, int]] = ()
    """The child and the number of each attempt that is over."""


class Scope:
    def __init__(self, listers: Listers, request: LogsRequest) -> None:
        self._listers, self._request = listers, request
        kind = find_kind(request.kind, listers)
        if not kind.runs:
            raise InvalidError(f"a {kind.key} is no workload, so it has no logs")
        if not request.name:
            raise InvalidError(f"the name of the {kind.key} is missing")
        namespace, name = request.namespace or "default", request.name
        # The array outlasts the job of its task.
        short = split_short_name(name)
        array = listers.objects[kind].get((namespace, short[0])) if short else None
        if short and array and array.array and not request.HasField("index"):
            name, request.index = short
        self._root = find(listers, kind, (namespace, name))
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

    def tasks_without_logs(self, saved: set[int]) -> int:
        """Counts an array's ended tasks that have neither a job nor an index in `saved`."""
        if not self._root.array or self._request.HasField("index"):
            return 0
        record = array_record(self._listers, self.uid)
        ended = record.succeeded | record.failed
        present = {job.array_task.number for job in self._task_jobs() if job.array_task}
        return len(ended) - sum(index in ended for index in saved | present)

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

    def runs(self, *, starting: bool = False) -> list[Run]:
        """With `starting`, it includes the attempts that their agents have yet to report."""
        jobs = self._workloads()
        return [run for step, job in jobs for run in self._runs_of(job, step, starting)]

    def leaving_runs(self) -> list[Run]:
        jobs = (job for _, job in self._workloads() if self._is_leaving(job))
        return [run for job in jobs for run in self._runs_of(job)]

    def current(self, run: Run) -> Run | None:
        """Returns the attempt as it is now, unless its member no longer has it."""
        job = self._listers.workloads.get(run.id.uid)
        return next((now for now in self._runs_of(job) if now.id == run.id), None) if job else None

    def _is_leaving(self, job: Stored) -> bool:
        placement = self._listers.placements.get(job.uid)
        return bool(placement and placement.outcome and job.array_task)

    def _runs_of(self, job: Stored, step: str = "", starting: bool = False) -> Iterator[Run]:
        if not (placement := self._listers.placements.get(job.uid)):
            return
        task, leaving = job.array_task, self._is_leaving(job)
        index, owner = (task.number, task.array_uid) if task else (None, job.uid)
        for child, attempt, cluster, running in self._attempts(placement, starting):
            if self._covers(child) and self._request.attempt in (0, attempt):
                origin = LogOrigin(
                    step=step, child=child.name, attempt=attempt, cluster=cluster, index=index
                )
                yield Run(AttemptId(job.uid, child.key, attempt), origin, leaving, owner, running)

    def _attempts(
        self, placement: Placement, starting: bool
    ) -> Iterator[tuple[Child, int, str, bool]]:
        """Yields each one's child, number and cluster, and whether it runs."""
        present = set()
        for child in placement.children.values():
            remains = child.end and child.ran and child.cluster and not child.expired
            if child.stage is Stage.CREATED or remains or (starting and child.issued):
                present.add(child.key)
                yield child, child.attempt, child.cluster, not child.end
        # The pods of a withdrawn attempt still print during their grace period.
        for stone in placement.tombstones:
            own = placement.children.get(stone.key)
            latest = stone.key not in present or self._request.attempt
            if own and latest and stone.blocks and not stone.api_kind.endswith(VOLUME_CLAIM.name):
                yield own, stone.attempt, stone.cluster, False

    def owners(self, now: float) -> list[Owner]:
        listers, root = self._listers, self._root
        if self.deleted:
            return []
        if self.has_array_tasks:
            uid = root.array_task.array_uid if root.array_task else self.uid
            keys = array_key(uid), fmt.key(fmt.PLACEMENTS, self.uid)
            placements = (listers.placements.get(job.uid) for _, job in self._workloads())
            clusters = {name for each in placements if each for name in _lately_left(each, now)}
            return [Owner(uid, max(map(listers.revision_of, keys)), clusters)]
        if root.workload:
            return [self._owner(self.uid, "", now)]
        steps = [self._request.step] if self._request.step else self._steps()
        launches = ((step, step_record(listers, self.uid, step).latest) for step in steps)
        return [self._owner(launch.uid, step, now) for step, launch in launches if launch]

    def _owner(self, uid: str, step: str, now: float) -> Owner:
        version = self._listers.revision_of(fmt.key(fmt.PLACEMENTS, uid))
        placement = self._listers.placements.get(uid) or Placement(uid, "")
        children = [child.name for child in placement.children.values()]
        ended = [(run.child, run.attempt) for run in placement.runs if run.ended]
        return Owner(uid, version, _lately_left(placement, now), step, children, ended)

    def of_chosen_tasks(self, entries: Iterable[Entry]) -> list[Entry]:
        """Leaves out the saved logs of an array's other tasks, and of those that run again."""
        request, root = self._request, self._root
        if task := root.array_task:
            return [e for e in entries if (e.run, e.number) == (task.run, task.number)]
        if not root.array:
            return list(entries)
        chosen = [e for e in entries if not request.HasField("index") or e.number == request.index]
        record = array_record(self._listers, self.uid)
        runs = dict(sorted((entry.number, entry.run) for entry in chosen))
        again = {job.array_task.number for job in self._task_jobs() if job.array_task}
        return [
            e
            for e in chosen
            if e.run == record.run
            or (e.run == runs[e.number] and e.number in record.succeeded and e.number not in again)
        ]

    def covers_saved(self, owner: Owner, entry: Entry, saved: SavedLog) -> bool:
        name = self._root.name[1] + f"-{owner.step}" * bool(owner.step)
        if self._root.array:
            name = task_of(self._root.object, entry.run, entry.number).name
        return self._fits(name, saved.origin, saved.lines)

    def _fits(self, workload: str, origin: LogOrigin, lines: LogLines) -> bool:
        request, choice = self._request, self._request.choice
        group = origin.child.removeprefix(f"{workload}-").rpartition("-")[0]
        return (
            request.child in ("", origin.child, group)
            and request.attempt in (0, origin.attempt)
            and choice.task in ("", lines.task)
            and choice.pod in ("", lines.pod)
            and choice.container in ("", lines.container)
        )

    def failures(self) -> list[Failure]:
        """The earliest first, of any attempt unless one was asked for."""
        named = self._array_failures() if self._root.array else self._own_failures()
        found = (each for name, each in named if self._fits(name, each.origin, each.lines))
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


def _lately_left(placement: Placement, now: float) -> set[str]:
    """The clusters in which its pods have just gone, or are going."""
    ended = (run for run in placement.runs if run.ended and now - run.ended < _RECENT_SECONDS)
    return {run.cluster for run in ended} | {s.cluster for s in placement.tombstones if s.blocks}
