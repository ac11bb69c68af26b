"""Decides when the job of an array's task that has ended is removed. Its pods' logs go with it."""

from collections.abc import Callable, Sequence

from hyperfed.kinds.workload import Workload
from hyperfed_hub.arrays.records import Task

LEAST_SECONDS = 15
"""Long enough for an agent to send a failure's last lines, and for a follower to ask for more."""
LONGEST_AWAITED_SECONDS = 300
MOST_AWAITED = 1000
MOST_KEPT_FOR_TTL = 100
_LOOK_SECONDS = 2


def removable(
    workload: Workload,
    tasks: Sequence[Task],
    now: float,
    since: float,
    is_awaited: Callable[[Task], bool],
) -> tuple[list[str], float | None]:
    """Return the UIDs of the jobs to remove, and when to look again.

    `since` is when this hub began to lead, since nobody could ask it to keep a job before.
    `is_awaited` says whether some of a task's output has yet to be read.
    """
    ttl = max(group.ttl or 0 for group in workload.groups.values())
    ended = sorted(((t.outcome.at, t) for t in tasks if t.outcome), reverse=True)
    due, times, awaited = [], [], 0
    for position, (at, task) in enumerate(ended):
        until = max(max(at, since) + LEAST_SECONDS, at + ttl * (position < MOST_KEPT_FOR_TTL))
        patient = now < until + LONGEST_AWAITED_SECONDS and awaited < MOST_AWAITED
        if now < until:
            times.append(until)
        elif patient and is_awaited(task):
            awaited += 1
            times.append(now + _LOOK_SECONDS)
        else:
            due.append(task.uid)
    return due, min(times, default=None)
