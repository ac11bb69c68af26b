"""Builds the counts that a kind's own controller puts in a status, for scripts that read them."""

from collections.abc import Callable, Sequence

from hyperfed.jsontypes import Json
from hyperfed.kinds.anatomy import REPLICA_MAPS
from hyperfed.kinds.workload import Workload
from hyperfed.registry import BATCH_JOB
from hyperfed_hub.model.job_progress import finished_by
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import ChildReport, Presence, TaskReport


def own_counts(
    workload: Workload,
    placement: Placement,
    report_of: Callable[[Child], ChildReport | None],
    previous: Json,
) -> Json:
    """While a child has no report, what `previous` said stands."""
    if workload.kind is not BATCH_JOB and workload.kind not in REPLICA_MAPS:
        return {}
    # A report may come before the record says that the child was created.
    children = [child for child in placement.children.values() if child.issued or child.end]
    reports = [r for r in map(report_of, children) if r and r.presence is Presence.PRESENT]
    tasks = [task for report in reports for task in report.tasks]
    known = len(reports) >= sum(child.stage is not Stage.CREATING for child in children)
    ended = all(child.end for child in children)

    def counts(own: Sequence[TaskReport], before: Json) -> Json:
        now = {
            "active": sum(task.running for task in own),
            "succeeded": sum(task.succeeded for task in own),
            "failed": sum(task.failed for task in own),
        }
        if workload.kind is BATCH_JOB:
            now = {"active": now["active"] + sum(task.pending for task in own)}
        return {
            state: count
            for state in now
            if (count := now[state] if known else before.get(state))
            and not (ended and state == "active")
        }

    if workload.kind is BATCH_JOB:
        status = counts(tasks, previous)
        # Pods of earlier attempts are gone, and so may be those that the member has cleared away.
        now = sum(report.progress.succeeded for report in reports)
        earlier_attempts = finished_by(placement, workload.groups[""]).succeeded
        succeeded = max(status.get("succeeded", 0), now, earlier_attempts)
        return status | ({"succeeded": succeeded} if succeeded else {})
    earlier = previous.get("replicaStatuses", {})
    roles = {
        role: counts([task for task in tasks if task.name == role.lower()], earlier.get(role, {}))
        for role in workload.groups[""].template.spec[REPLICA_MAPS[workload.kind]]
    }
    return {"replicaStatuses": roles}
