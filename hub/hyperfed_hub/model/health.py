"""Decides whether a child, a group and a whole gang have their minimum of available pods.

One that has fewer is *in breach*. The rules follow Grove's `MinAvailableBreached` condition.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hyperfed.kinds import phases
from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.job_progress import for_the_rest
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import ChildReport, TaskReport

_UNSCHEDULED = "ScheduledReplicasBelowMinAvailable"


class Health(NamedTuple):
    started: bool
    """It has all the nodes that it was admitted with."""
    reason: str = ""
    """Why it is in breach, if it is."""
    tasks: tuple[str, ...] = ()
    """Its tasks that are in breach."""


def assess(child: Child, report: ChildReport, *, elastic: bool) -> Health:
    if report.phase in phases.ENDINGS:
        return Health(started=True)
    # A copy of a Job isn't made smaller for the work that it has left.
    quorum = for_the_rest(child.template, child.carried).quorum
    reported = {task.name: task for task in report.tasks}
    by_task, wanted, total = quorum.per_pod_set, quorum.minimum, Counter[str]()
    short, unscheduled, whole = [], False, True
    for pod_set in quorum.pod_sets:
        pods, minimum = reported.get(pod_set.name) or TaskReport(pod_set.name), pod_set.minimum
        if pod_set.deferred and not (pods.pending or pods.bound or pods.succeeded or pods.failed):
            wanted -= minimum
            continue
        if pod_set.winds_down and child.started:
            # The member may have deleted the pods that have done their part.
            minimum = min(minimum, pods.pending + pods.running + pods.unknown + pods.succeeded)
            wanted -= pod_set.minimum - minimum
        scheduled = pods.bound + pods.succeeded + pods.failed
        available = pods.bound - pods.faulty + pods.succeeded
        total.update(scheduled=scheduled, available=available, pods=pod_set.pods)
        whole &= scheduled >= (minimum if pod_set.autoscaled else pod_set.pods)
        if by_task and available < minimum:
            short.append(pod_set.name)
            unscheduled |= scheduled < minimum
    visible = not all(pod_set.unmarked for pod_set in quorum.pod_sets)
    if visible and not total and not child.started and report.phase != "Running":
        # No pod has shown yet, and any of them may be one that comes later.
        return Health(False, _UNSCHEDULED)
    if not by_task:
        wanted = min(quorum.minimum, total["pods"])
    unscheduled |= total["scheduled"] < wanted
    started = not unscheduled if elastic else whole
    if not short and total["available"] >= wanted:
        return Health(started)
    return Health(started, _UNSCHEDULED if unscheduled else "InsufficientReadyPods", tuple(short))


def is_working(report: ChildReport) -> bool:
    """A breach also ends when a job gives up, and that is no recovery."""
    return report.goes_on and report.total("bound") > report.total("faulty")


class Availability(NamedTuple):
    children: int
    """How many count. An open group is one child."""
    short_groups: list[str]
    """The groups that are below their own minimum."""

    def meets(self, minimum: int) -> bool:
        return self.children >= minimum and not self.short_groups


def availability(
    workload: Workload,
    children: Iterable[Child],
    counts: Callable[[Child], bool],
    *,
    unrecorded: bool = False,
) -> Availability:
    """Count the children for which `counts` is true, and with `unrecorded` those never placed."""
    by_group = defaultdict(list)
    for child in children:
        by_group[child.group].append(child)
    total, short = 0, []
    for name, group in workload.groups.items():
        own = by_group[name]
        good = sum(map(counts, own)) + unrecorded * max(group.replicas - len(own), 0)
        if not (group.open and own):
            total += good
        elif group.plain and own[0].share is None:
            # Copies of a plain job are independent, so one is enough.
            total += good > 0
        else:
            total += good == len(own)
        if good < min(
            workload.options.group_min_available.get(name, 0), max(len(own), group.replicas)
        ):
            short.append(name)
    return Availability(total, short)
