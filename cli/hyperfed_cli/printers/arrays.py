"""Formats the parts of `describe` that only an array has."""

from collections.abc import Iterator

from hyperfed import marks, summaries
from hyperfed.resources import ArrayStatus, Resource
from hyperfed_cli.output import table

_INDENT = "  "


def array_facts(array: ArrayStatus) -> dict[str, str]:
    return {
        "Tasks": f"{array.total}: {summaries.task_counts(array)}",
        "Failed indexes": array.failed_indexes,
        "Run": str(array.run) if array.run > 1 else "",
    }


def array_sections(item: Resource, array: ArrayStatus) -> Iterator[str]:
    if array.tasks:
        rows = [
            (task.index, task.name, task.phase, ",".join(task.clusters) or "-", task.message)
            for task in array.tasks
        ]
        shown = table([("INDEX", "NAME", "PHASE", "CLUSTERS", "MESSAGE"), *rows], _INDENT)
        listing = f"hyperfed get {item.type.key} -l {marks.ARRAY_NAME}={item.name}"
        more = f"\n{_INDENT}`{listing}` lists all that have a job"
        yield f"Unfinished tasks:\n{shown}" + more * (len(rows) < array.running + array.waiting)
    if array.failures:
        failed = [(f.index, f.exit_code or "-", f.reason, f.message) for f in array.failures]
        lines = ["Failed tasks:", table([("INDEX", "EXIT", "REASON", "MESSAGE"), *failed], _INDENT)]
        if more_failed := array.failed - len(failed):
            lines.append(f"{_INDENT}and {more_failed} more")
        if item.status.phase == "Failed":
            again = f"hyperfed retry {item.type.key} {item.name}"
            lines.append(f"{_INDENT}Hint: `{again}` runs the failed tasks again")
        yield "\n".join(lines)
