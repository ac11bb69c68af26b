"""Decides whether a workload's pods pass the probes that later steps of its flow wait for.

Once a probe has passed, it counts as passed for the rest of the attempt. The result is kept in the
status and, when the child ends, also in the placement record, since the status may lag behind.
"""

from hyperfed.flows import Probe, read_probes
from hyperfed.jsontypes import Json
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import ChildReport, TaskReport

_REACHED = {
    "Pending": ("pending", "running", "succeeded"),
    "Running": ("running", "succeeded"),
    "Succeeded": ("succeeded",),
    "Failed": ("failed",),
}


def why_not_passed(probe: Probe, placement: Placement, status: Json) -> str:
    """Why the probe hasn't passed in every child of the workload. Empty if it has."""
    entries = {(e.get("group", ""), e["index"]): e for e in status.get("children", ())}
    children = {(child.group, child.index): child for child in placement.children.values()}
    if placement.outcome and placement.outcome.type == "Completed":
        # It may have been allowed to complete without the others.
        slots = [slot for slot, c in children.items() if c.end and c.end.phase == "Completed"]
    else:
        slots = list(entries | children)
    for slot in slots:
        child = children.get(slot)
        if child is None or child.stage is Stage.WAITING:
            return "its job waits to be placed"
        if why := _judge(probe, child, None, entries.get(slot, {})):
            return f"in {child.cluster}, {why}"
    return "" if slots else "its job waits to be placed"


def wanted(child: Child) -> tuple[Probe, ...]:
    return read_probes(child.template.manifest["metadata"].get("annotations", {}))


def results(child: Child, report: ChildReport | None, earlier: Json) -> list[Json]:
    """The probe results for the child's entry in a status. `earlier` is its last entry."""
    found = []
    for probe in wanted(child):
        why = _judge(probe, child, report, earlier)
        result = {"id": probe.id, "probe": str(probe), "passed": not why}
        found.append(result | {"message": why} if why else result)
    return found


def passed_in(child: Child, report: ChildReport) -> tuple[str, ...]:
    """The ids of the probes that pass by this report."""
    return tuple(probe.id for probe in wanted(child) if not _reported(probe, child, report))


def _judge(probe: Probe, child: Child, report: ChildReport | None, entry: Json) -> str:
    if not _sizes(probe, child):
        return ""
    if end := child.end:
        awaits_end = probe.phase in ("Succeeded", "Failed")
        if end.phase != "Completed" and not awaits_end:
            return f"{child.name} ended {end.phase}"
        # Volcano may complete a job before it has counted every pod, or by killing some.
        completes = end.phase == "Completed" and probe.kind == "status" and probe.phase != "Failed"
        if completes or probe.id in end.passed:
            return ""
    known = entry.get("probes", ()) if entry.get("attempt") == child.attempt else ()
    last: Json = next((result for result in known if result["id"] == probe.id), {})
    if last.get("passed"):
        return ""
    if report:
        return _reported(probe, child, report)
    return str(last.get("message", f"{child.name} hasn't started"))


def _reported(probe: Probe, child: Child, report: ChildReport) -> str:
    tasks = {task.name: task for task in report.tasks}
    phase = probe.phase or "Running"
    answer = report.probes.get(probe.id)
    if answer is None:
        for name, size in _sizes(probe, child).items():
            task = tasks.get(name, TaskReport(name))
            count = sum(getattr(task, state) for state in _REACHED[phase])
            if count < size:
                return f"{count} of {size} pods of task {name} have reached {phase}"
        return "" if probe.kind == "status" else "the agent has reported no answer"
    return answer


def _sizes(probe: Probe, child: Child) -> dict[str, int]:
    """The pods that the probe covers, by task. A part of a split job may have none."""
    sets = child.template.pod_sets()
    return {s.name: s.pods for s in sets if s.pods and probe.task in ("", s.name)}
