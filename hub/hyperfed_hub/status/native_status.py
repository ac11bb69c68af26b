"""Builds the counts that a kind's own controller puts in a status, for scripts that read them."""

from collections.abc import Callable

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import with_entries
from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.job_progress import finished_by
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import ChildReport, Presence


def own_counts(
    workload: Workload,
    placement: Placement,
    report_of: Callable[[Child], ChildReport | None],
    previous: Json,
) -> Json:
    """While a child has no report, what `previous` said stands."""
    adapter, group = workload.kind.adapter, workload.groups[""]
    if not (places := adapter.status_counts(group.template.spec)):
        return {}
    # A report may come before the record says that the child was created.
    children = [child for child in placement.children.values() if child.issued or child.end]
    reports = [r for r in map(report_of, children) if r and r.presence is Presence.PRESENT]
    tasks = [task for report in reports for task in report.tasks]
    known = len(reports) >= sum(child.stage is not Stage.CREATING for child in children)
    ended = all(child.end for child in children)

    status: Json = {}
    for at, part, fields in places:
        own = [task for task in tasks if part in (None, task.name)]
        counts = {
            field: sum(getattr(task, state) for task in own for state in states)
            if known
            else value_at(previous, (*at, field))
            for field, states in fields.items()
            if not (ended and field == "active")
        }
        status = with_entries(status, at, {field: n for field, n in counts.items() if n})
    if adapter.keeps_progress:
        # Pods of earlier attempts are gone, and so may be those that the member has cleared away.
        now = sum(report.progress.succeeded for report in reports)
        if succeeded := max(now, finished_by(placement, group).succeeded):
            status["succeeded"] = succeeded
    return status
