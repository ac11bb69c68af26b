"""Whether a child, a group and a whole gang have their minimum, after Grove."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hyperfed.kinds import vcjob
from hyperfed.kinds.workload import Workload
from hyperfed_hub.records import Child
from hyperfed_hub.reports import ChildReport, TaskReport


class Health(NamedTuple):
    started: bool
    """It has all the nodes that it was admitted with."""
    reason: str = ""
    """Why it is in breach, if it is."""
    tasks: tuple[str, ...] = ()
    """Its tasks that are in breach."""


def assess(child: Child, report: ChildReport, *, elastic: bool) -> Health:
    if report.phase in vcjob.ENDINGS:
        return Health(started=True)
    spec = child.template.spec
    reported = {task.name: task for task in report.tasks}
    # Below the sum of its tasks' minimums, Volcano heeds only the job's.
    by_task = spec["minAvailable"] >= sum(task["minAvailable"] for task in spec["tasks"])
    wanted, total = spec["minAvailable"], Counter[str]()
    short, unscheduled, whole = [], False, True
    for task in spec["tasks"]:
        pods = reported.get(task["name"]) or TaskReport(task["name"])
        if task.get("dependsOn") and not (
            pods.pending or pods.bound or pods.succeeded or pods.failed
        ):
            wanted -= task["minAvailable"]
            continue
        scheduled = pods.bound + pods.succeeded + pods.failed
        available = pods.bound - pods.faulty + pods.succeeded
        total.update(scheduled=scheduled, available=available, pods=task["replicas"])
        whole &= scheduled >= task["replicas"]
        if by_task and available < task["minAvailable"]:
            short.append(task["name"])
            unscheduled |= scheduled < task["minAvailable"]
    if not by_task:
        wanted = min(spec["minAvailable"], total["pods"])
    unscheduled |= total["scheduled"] < wanted
    started = not unscheduled if elastic else whole
    if not short and total["available"] >= wanted:
        return Health(started)
    reason = "ScheduledReplicasBelowMinAvailable" if unscheduled else "InsufficientReadyPods"
    return Health(started, reason, tuple(short))


class Standing(NamedTuple):
    children: int
    """How many count. An open group is one child."""
    short_groups: list[str]
    """Those below their own minimum."""

    def holds(self, minimum: int) -> bool:
        return self.children >= minimum and not self.short_groups


def standing(
    workload: Workload,
    children: Iterable[Child],
    counts: Callable[[Child], bool],
    *,
    unborn: bool = False,
) -> Standing:
    """`counts` judges the children that have a record, and `unborn` those that don't yet."""
    by_group = defaultdict(list)
    for child in children:
        by_group[child.group].append(child)
    total, short = 0, []
    for name, group in workload.groups.items():
        own = by_group[name]
        good = sum(map(counts, own)) + unborn * max(group.replicas - len(own), 0)
        if not (group.open and own):
            total += good
        elif group.plain and own[0].share is None:
            # Copies of a plain job owe each other nothing.
            total += good > 0
        else:
            total += good == len(own)
        if good < min(
            workload.options.group_min_available.get(name, 0), max(len(own), group.replicas)
        ):
            short.append(name)
    return Standing(total, short)
