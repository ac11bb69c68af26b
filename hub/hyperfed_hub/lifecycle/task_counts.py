"""Counts a child's pods by task and state. Only flows show these, so only their steps keep them.

The counts are kept in the status and, when the child ends, also in the placement record.
"""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import ChildReport

Counts = dict[str, dict[str, int]]

_ENDS = ("succeeded", "failed")
_STATES = ("pending", "running", *_ENDS, "unknown")


def final(child: Child, report: ChildReport) -> tuple[tuple[str, int, int], ...]:
    """The counts to store in the child's `End`."""
    return tuple((t.name, t.succeeded, t.failed) for t in report.tasks if _kept(child))


def for_status(child: Child, report: ChildReport | None, earlier: Json) -> Counts:
    """`earlier` is the child's last entry in a status."""
    if not _kept(child):
        return {}
    last: Counts = earlier.get("tasks", {})
    if report is None:
        return _ended(child, last) if child.end else last
    now = _non_zero({t.name: {s: getattr(t, s) for s in _STATES} for t in report.tasks})
    return _ended(child, last, now) if child.end else now


def of(child: Child, entry: Json) -> Counts:
    """`entry` is the child's in a status, which may lag behind its end."""
    tasks = _tasks(child)
    if len(tasks) != 1:
        return for_status(child, None, entry)
    counts = {state: entry.get(state, 0) for state in _STATES}
    if child.end:
        counts = {state: max(getattr(child.end, state), counts[state]) for state in _ENDS}
    return _non_zero({tasks[0]: counts})


def _kept(child: Child) -> bool:
    """Whether to keep counts by task. With only one task, the job's own counts will do."""
    annotations = child.template.manifest["metadata"].get("annotations", {})
    return marks.FLOW in annotations and len(_tasks(child)) > 1


def _tasks(child: Child) -> list[str]:
    return [pod_set.name for pod_set in child.template.pod_sets() if pod_set.pods]


def _ended(child: Child, *seen: Counts) -> Counts:
    """Volcano wipes a finished job's counts, and its last pods may be reported after it."""
    assert child.end
    at_end = {task: dict(zip(_ENDS, counts, strict=True)) for task, *counts in child.end.tasks}
    return _non_zero(
        {
            task: {s: max(one.get(task, {}).get(s, 0) for one in (at_end, *seen)) for s in _ENDS}
            for task in _tasks(child)
        }
    )


def _non_zero(counts: Counts) -> Counts:
    found = {task: {s: n for s, n in states.items() if n} for task, states in counts.items()}
    return {task: states for task, states in found.items() if states}
