"""Runs a job trace through the scheduler in virtual time.

Members start pods at once, on the nodes that were reserved for them. The scheduler learns of a
job's end only when it happens.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hyperfed.errors import InvalidError
from hyperfed.fleet import Fleet
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import Workload, read_workload
from hyperfed.quantity import UNIT, accelerators_among
from hyperfed.registry import HYPERJOB
from hyperfed_hub.dryrun.fleet_devices import as_device_plugin
from hyperfed_hub.dryrun.plan import state_of
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import Amounts, AttemptId, ChildReport, Presence, Report, TaskReport
from hyperfed_hub.scheduler.scheduler import HOLD_AFTER, Scheduler

GPUS_PER_POD = 8
MOST_GPUS = 100_000 * GPUS_PER_POD
_LARGE = 32


class TraceJob(NamedTuple):
    submit: float
    duration: float
    gpus: int


class Sample(NamedTuple):
    time: float
    gpus_used: int
    waiting: int


def _workload(gpus: int, resource: str, split: bool) -> Workload:
    amount = {resource: min(gpus, GPUS_PER_POD)}
    pod = {"containers": [{"name": "main", "resources": {"requests": amount}}]}
    task = {"name": "worker", "replicas": math.ceil(gpus / GPUS_PER_POD), "template": {"spec": pod}}
    group = {"name": "job", "templateSpec": {"tasks": [task]}}
    return read_workload(
        {
            "apiVersion": HYPERJOB.api_version,
            "kind": HYPERJOB.name,
            "metadata": {"name": "trace", "namespace": "default"},
            "spec": {
                "replicatedJobs": [group | ({"splitPolicy": {"mode": "auto"}} if split else {})]
            },
        }
    )


class Replay:
    def __init__(
        self, fleet: Fleet, jobs: Sequence[TraceJob], *, split: bool, hold_after: float = HOLD_AFTER
    ) -> None:
        self._jobs = sorted(jobs, key=lambda job: job.submit)
        self._state = state_of(fleet)
        if sharing := self._state.members.sharing:
            raise InvalidError(f"a trace counts whole GPUs, but {min(sharing)} has shared ones")
        for name, member in self._state.members.items():
            # A trace counts GPUs, and says nothing of how its jobs ask for them.
            self._state.report(name, as_device_plugin(member))
            member.configure(replace(member.spec, pools=()))
        self._scheduler = Scheduler(self._state, hold_after)
        capacity = self._state.total_capacity()
        accelerators = {name: capacity[name] for name in accelerators_among(capacity)}
        if not accelerators:
            raise InvalidError("no node of the fleet has an accelerator, such as nvidia.com/gpu")
        self._resource = "nvidia.com/gpu" if "nvidia.com/gpu" in accelerators else max(accelerators)
        self.gpus = accelerators[self._resource] // UNIT
        sizes = {job.gpus for job in jobs}
        self._shapes = {gpus: _workload(gpus, self._resource, split) for gpus in sizes}
        self._ends: list[tuple[float, int]] = []
        self._waits: dict[int, float] = {}
        self._gpus_used = 0
        self.samples: list[Sample] = []

    def run(self) -> Iterator[int]:
        """Yields how many jobs have started, now and then."""
        jobs, ends, submitted = self._jobs, self._ends, 0
        while (retry := self._scheduler.retries.next_timer) or submitted < len(jobs) or ends:
            arrival = jobs[submitted].submit if submitted < len(jobs) else math.inf
            now = min(arrival, ends[0][0] if ends else math.inf, retry or math.inf)
            while ends and ends[0][0] <= now:
                self._finish(heapq.heappop(ends)[1])
            while submitted < len(jobs) and jobs[submitted].submit <= now:
                shape, uid = self._shapes[jobs[submitted].gpus], f"{submitted:09}"
                self._state.put_workload(replace(shape, uid=uid, created=now))
                submitted += 1
            while changes := self._scheduler.decide(now):
                for uid in dict(changes):
                    self._obey(uid, now)
            self.samples.append(Sample(now, self._gpus_used, submitted - len(self._waits)))
            if len(self.samples) % 256 == 0:
                yield len(self._waits)
        yield len(self._waits)

    def _obey(self, uid: str, now: float) -> None:
        placement = self._state.placements[uid]
        if placement.outcome:
            self._forget(placement)
        for child in placement.children.values():
            id_ = AttemptId(uid, child.key, child.attempt)
            if child.stage is Stage.CHECKING:
                report = Report(children={id_: ChildReport(id_, Presence.ACCEPTED)})
                self._state.report(child.cluster, report)
            elif child.stage is Stage.CREATING:
                self._start(id_, child)
                if int(uid) not in self._waits:
                    job = self._jobs[int(uid)]
                    self._waits[int(uid)] = now - job.submit
                    self._gpus_used += job.gpus
                    heapq.heappush(self._ends, (now + job.duration, int(uid)))

    def _start(self, id_: AttemptId, child: Child) -> None:
        member, [pod_set] = self._state.members[child.cluster], child.template.pod_sets()
        table = member.table
        hosts = child.hosts[0] if child.hosts else self._any_hosts(id_, child)
        usage = {
            table.nodes[table.by_host[host]].name: {r: n * pods for r, n in pod_set.shape.requests}
            for host, pods in hosts.items()
        }
        tasks = (TaskReport(pod_set.name, running=pod_set.pods, bound=pod_set.pods),)
        report = ChildReport(id_, Presence.PRESENT, phase="Running", tasks=tasks, usage=usage)
        self._send(child.cluster, report, usage, 1)

    def _any_hosts(self, id_: AttemptId, child: Child) -> dict[str, int]:
        """Choose nodes for a job that is so large that its record names none."""
        capacity = self._state.members[child.cluster].capacity_without([id_])
        [(_, pods, shape)] = child.template.pod_sets()
        return capacity.hosts(capacity.fill(shape, pods)[1])

    def _finish(self, index: int) -> None:
        uid = f"{index:09}"
        self._gpus_used -= self._jobs[index].gpus
        for child in self._state.placements[uid].children.values():
            id_ = AttemptId(uid, child.key, child.attempt)
            running = self._state.members[child.cluster].children[id_]
            tasks = tuple(TaskReport(task.name, succeeded=task.running) for task in running.tasks)
            done = ChildReport(id_, Presence.PRESENT, phase="Completed", tasks=tasks)
            self._send(child.cluster, done, running.usage, -1)

    def _send(
        self, cluster: str, child: ChildReport, usage: Mapping[str, Amounts], sign: int
    ) -> None:
        report, used = Report(children={child.id: child}), self._state.members[cluster].usage
        for node, amounts in usage.items():
            before = used.get(node, {})
            report.usage[node] = {**before} | {
                r: before.get(r, 0) + sign * n for r, n in amounts.items()
            }
        self._state.report(cluster, report)

    def _forget(self, placement: Placement) -> None:
        state = self._state
        del state.workloads[placement.uid]
        state.set_placement(placement.uid, None)
        for child in placement.children.values():
            id_ = AttemptId(placement.uid, child.key, child.attempt)
            state.members[child.cluster].apply(Report(children={id_: None}))

    def result(self) -> Json:
        waits = [(self._jobs[index].gpus, wait) for index, wait in self._waits.items()]
        large = sorted(wait for gpus, wait in waits if gpus >= _LARGE)
        gpus = sum(gpus for gpus, _ in waits)
        return {
            "jobs": len(self._jobs),
            "meanWaitSeconds": round(sum(wait for _, wait in waits) / (len(waits) or 1), 1),
            "gpuWeightedMeanWaitSeconds": round(
                sum(n * wait for n, wait in waits) / (gpus or 1), 1
            ),
            "largeJobP99WaitSeconds": large[math.ceil(0.99 * len(large)) - 1] if large else 0,
            "neverStarted": len(self._jobs) - len(waits),
        }
