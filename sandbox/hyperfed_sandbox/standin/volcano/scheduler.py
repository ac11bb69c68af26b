"""Simulates Volcano's scheduler: enqueues PodGroups, and binds each gang whole or not at all.

Its messages keep Volcano's wording where an agent might pass them on or tell them apart.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed_sandbox.standin.objects import (
    created_at,
    deleting,
    key_of,
    owning_job,
    phase_of,
    status_of,
)
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.scheduling.binding import Binder, Verdicts
from hyperfed_sandbox.standin.scheduling.kube_scheduler import schedule_others
from hyperfed_sandbox.standin.scheduling.nodes import Node, NodeSnapshot
from hyperfed_sandbox.standin.scheduling.pod_info import PodInfo
from hyperfed_sandbox.standin.volcano.queues import queue_of, state_of
from hyperfed_sandbox.standin.volcano.shares import Shares

_OVERCOMMIT = 1.2
_CREATION_SECONDS = 3  # A gang that is short of pods this soon is probably still being made.
_SETTLED = ("Bound", "Running", "Succeeded")


@dataclass(slots=True)
class _Gang:
    group: Json
    pods: list[PodInfo] = field(default_factory=list)

    @property
    def size(self) -> int:
        return int(self.group.get("spec", {}).get("minMember", 0))

    def where(self, *states: str) -> list[PodInfo]:
        return [info for info in self.pods if info.state in states]

    def minimum(self) -> Counter[str]:
        listed = amounts(self.group.get("spec", {}).get("minResources"))
        quota_only = ("requests.", "limits.", "count/")
        return Counter({name: n for name, n in listed.items() if not name.startswith(quota_only)})

    def held(self) -> Counter[str]:
        return sum((Counter(info.requests) for info in self.pods if info.node), Counter())

    def floors(self) -> Counter[str]:
        """Each task's minimum. They count only if the gang's size leaves room for them all."""
        floors = Counter[str](self.group.get("spec", {}).get("minTaskMember") or {})
        return floors if floors.total() <= self.size else Counter()

    def whole_with(self, more: Iterable[PodInfo]) -> bool:
        tasks = Counter(info.task for info in (*self.where(*_SETTLED), *more))
        return tasks.total() >= self.size and tasks >= self.floors()

    def rank(self) -> tuple[object, ...]:
        priority = max((c.pod["spec"].get("priority", 0) for c in self.pods), default=0)
        return -priority, self.group["metadata"]["creationTimestamp"], key_of(self.group)

    def summary(self) -> str:
        states = Counter(info.state for info in self.pods)
        counts = [f"{n} {state}" for state, n in sorted(states.items())]
        missing = len(self.where("Pending")) or len(self.where("Failed"))
        return (
            f"{missing}/{len(self.pods)} tasks in gang unschedulable: pod group is not ready, "
            + ", ".join([*counts, f"{self.size} minAvailable"])
        )


def schedule(
    nodes: Iterable[Node],
    pods: list[PodInfo],
    groups: Iterable[Json],
    queues: Mapping[str, Json],
    now: float,
    cogroups: Mapping[str, Iterable[Json]] | None = None,
    *,
    real_scheduler: bool = False,
) -> Plan:
    """Run one cycle of every scheduler. Volcano goes first, and `cogroups` are for the others."""
    gangs = {key_of(group): _Gang(group) for group in groups if not deleting(group)}
    ungrouped = []
    for info in pods:
        if gang := gangs.get((info.namespace, info.group)):
            gang.pods.append(info)
        elif info.ours and info.state == "Pending" and not info.group:
            ungrouped.append(info)
    session = _Session(NodeSnapshot(nodes, pods), queues, gangs.values(), now)
    ordered = sorted(gangs.values(), key=lambda gang: (-session.priority_of(gang), gang.rank()))
    admitted = [gang for gang in ordered if phase_of(gang.group) not in ("", "Pending")]
    session.enqueue([gang for gang in ordered if phase_of(gang.group) in ("", "Pending")], admitted)
    for gang in admitted:
        session.allocate(gang)
    for info in ungrouped:
        session.allocate_alone(info)
    schedule_others(session, pods, cogroups or {}, real_scheduler=real_scheduler)
    return session.plan.then(*session.writes)


class _Session(Binder):
    def __init__(
        self, nodes: NodeSnapshot, queues: Mapping[str, Json], gangs: Iterable[_Gang], now: float
    ) -> None:
        super().__init__(nodes, now)
        self.queues = queues
        self.allocated = defaultdict[str, Counter[str]](Counter)
        asked = defaultdict[str, Counter[str]](Counter)
        for gang in gangs:
            name = queue_of(gang.group)
            for info in gang.where("Bound", "Running", "Pending"):
                asked[name].update(info.requests)
                self.allocated[name].update(info.requests if info.node else ())
        self.shares = Shares(nodes.capacity(), queues, asked)

    def priority_of(self, gang: _Gang) -> int:
        """The priority of the gang's queue."""
        return int((self.queues.get(queue_of(gang.group), {}).get("spec") or {}).get("priority", 0))

    def enqueue(self, waiting: list[_Gang], admitted: list[_Gang]) -> None:
        """Only totals count here, so a gang that is let in may still fit on no nodes."""
        if not waiting:
            return
        capacity = self.nodes.capacity()
        promised = self.nodes.used()
        by_queue = defaultdict[str, Counter[str]](Counter)
        for gang in admitted:
            if phase_of(gang.group) == "Inqueue":
                promised += gang.minimum() - gang.held()
            if phase_of(gang.group) != "Completed":
                # Pods beyond a gang's minimum don't count here.
                by_queue[queue_of(gang.group)] += gang.minimum()
        for gang in waiting:
            name, needs = queue_of(gang.group), gang.minimum()
            # Volcano says this of every new gang, healthy or not.
            self._warn(gang, gang.summary())
            wanted = promised + needs
            over = [r for r in sorted(needs) if wanted[r] > capacity[r] * _OVERCOMMIT]
            refusal = self._queue_refusal(name, by_queue[name], needs)
            if over:
                refusal = f"resource in cluster is overused: overused {', '.join(over)}"
            if refusal:
                self._warn(gang, refusal)
            else:
                promised += needs
                by_queue[name] += needs
            self._set(gang, {"phase": "Pending" if refusal else "Inqueue"})

    def _queue_refusal(self, name: str, taken: Counter[str], needs: Counter[str]) -> str:
        if name not in self.queues:
            return f"queue {name} is not found"
        if state_of(self.queues[name]) != "Open":
            return f"queue {name} is not open"
        short = [r for r in sorted(needs) if taken[r] + needs[r] > self.shares.limit(name, r)]
        lacks = ", ".join(f"insufficient {resource}" for resource in short)
        return f"queue resource quota insufficient: {lacks}" if short else ""

    def _reserve_in(self, queue: str, pods: list[PodInfo]) -> tuple[Verdicts, Verdicts]:
        """Each pod must also fit in the queue's share, whatever the gang's `minResources` say."""
        chosen, refused = Verdicts(), Verdicts()
        for info in pods:
            found, failed = self.reserve([info])
            if found and (why := self._beyond_share(queue, info)):
                self.nodes.give_back(info)
                found, failed = [], [(info, why)]
            self.allocated[queue].update(info.requests if found else ())
            chosen += found
            refused += failed
        return chosen, refused

    def _beyond_share(self, queue: str, info: PodInfo) -> str:
        if state_of(self.queues.get(queue, {})) != "Open":
            return f"queue {queue} is not open"
        used = self.allocated[queue]
        over = [r for r, n in info.requests.items() if used[r] + n > self.shares.deserved(queue, r)]
        return f"queue {queue} has used its share of {', '.join(sorted(over))}" if over else ""

    def allocate(self, gang: _Gang) -> None:
        pending = [info for info in gang.where("Pending") if info.ours]
        if not gang.whole_with(pending):
            self._short_of_pods(gang, pending)
            return
        queue = queue_of(gang.group)
        chosen, refused = self._reserve_in(queue, _needed_first(gang, pending))
        if gang.whole_with(info for info, _ in chosen):
            self._report(gang, "", self.bind(chosen))
        else:
            for info, node in chosen:
                self.nodes.give_back(info)
                self.allocated[queue].subtract(info.requests)
                pod = f"{info.namespace}/{info.name}"
                later = "once minAvailable is satisfied"
                self.mark_unschedulable(
                    info, f"Pod {pod} can possibly be assigned to {node}, {later}"
                )
            fits = f"{len(chosen)} Schedulable, " if chosen else ""
            self._report(
                gang,
                f"{gang.summary()}; Pending: {fits}{len(refused)} Unschedulable. "
                f"Origin reason is {refused[0][0].name}: {refused[0][1]}",
            )
        for info, why in refused:
            self.mark_unschedulable(info, why)

    def _short_of_pods(self, gang: _Gang, pending: list[PodInfo]) -> None:
        patience = max((created_at(c.pod) + _CREATION_SECONDS for c in pending), default=0)
        if patience > self.now:
            self.plan.wake_at = min(self.plan.wake_at, patience)
        stuck = gang.where("Failed") or (pending and patience <= self.now)
        self._report(gang, gang.summary() if stuck else "")

    def _report(self, gang: _Gang, trouble: str, binding: int = 0) -> None:
        states = Counter(info.state for info in gang.pods)
        status: Json = {name.lower(): states[name] for name in ("Running", "Succeeded", "Failed")}
        live = states["Running"] + states["Bound"]
        if trouble and states["Running"]:
            status["phase"] = "Unknown"
        elif live + states["Succeeded"] + states["Failed"] >= gang.size:
            status["phase"] = "Running" if live or binding else "Completed"
        elif not (live or states["Pending"] or owning_job(gang.group)):
            # A submitter's group that has lost its pods queues again, and so holds its minimum.
            status["phase"] = "Inqueue"
        if trouble:
            self._warn(gang, trouble)
            new = {"type": "Unschedulable", "reason": "NotEnoughResources", "message": trouble}
            status["conditions"] = self.with_condition(gang.group, new | {"status": "True"})
        elif binding:
            # As in Volcano, an earlier Unschedulable condition stays, and stays true.
            new = {"type": "Scheduled", "status": "True", "reason": "the gang is placed"}
            status["conditions"] = self.with_condition(gang.group, new, renew=True)
        self._set(gang, status)

    def _set(self, gang: _Gang, fields: Json) -> None:
        before = status_of(gang.group)
        status = {name: value for name, value in (before | fields).items() if value}
        if status != before:
            self.writes.append(Write("update", "PodGroup", gang.group | {"status": status}))

    def _warn(self, gang: _Gang, message: str) -> None:
        self.plan.notices.append(Notice("PodGroup", gang.group, "Unschedulable", message, True))


def _needed_first(gang: _Gang, pending: list[PodInfo]) -> list[PodInfo]:
    """Pods that a task's minimum needs go first, or spare ones could take their room."""
    lacking = gang.floors() - Counter(info.task for info in gang.where(*_SETTLED))
    needed, spare = list[PodInfo](), list[PodInfo]()
    for info in sorted(pending, key=lambda c: (c.task, len(c.name), c.name)):
        lacking[info.task] -= 1
        (needed if lacking[info.task] >= 0 else spare).append(info)
    return needed + spare
