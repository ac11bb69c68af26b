"""Validates new flows, and users' edits of stored ones."""

from collections.abc import Iterator, Sequence

from hyperfed.errors import Problem
from hyperfed.flows.review import review_flow, templates_among
from hyperfed.registry import JOB_TEMPLATE, JOBFLOW
from hyperfed_hub.flows.records import State
from hyperfed_hub.lifecycle.validation import first_difference
from hyperfed_services.controllers.flows.storage import flow_record, step_record
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers


def flow_problems(
    listers: Listers, changes: Sequence[tuple[Stored | None, Stored]], *, restart: bool
) -> Iterator[tuple[int, Problem]]:
    """Yields the problems of each new or edited flow, with its position among the changes."""
    flows = [(n, old, new) for n, (old, new) in enumerate(changes) if new.kind is JOBFLOW]
    held = [*listers.objects[JOB_TEMPLATE].values(), *(new for _, new in changes)] if flows else []
    templates = templates_among(stored.object for stored in held)
    for index, old, new in flows:
        if old and old.object["spec"] == new.object["spec"]:
            continue
        found = review_flow(new.object, templates)[0]
        found += _edit_problems(listers, old, new, restart) if old else ()
        yield from ((index, problem) for problem in found)


def _edit_problems(listers: Listers, old: Stored, new: Stored, restart: bool) -> Iterator[Problem]:
    """Refuses what could have no effect any more, and what would stop a step unasked."""
    before, after = (stored.object["spec"]["flows"] for stored in (old, new))
    outcome = flow_record(listers, old.uid).outcome
    again = "delete the flow and apply it again, or use a new name"
    if before != after and outcome and outcome.type == "Completed":
        path = "spec.flows" + first_difference(before, after)
        yield Problem(f"can't change: {old.name[1]} has succeeded", path, again)
        return
    positions = {item["name"]: position for position, item in enumerate(after)}
    for item in before:
        name, position = item["name"], positions.get(item["name"])
        if position is not None and after[position] == item:
            continue
        state = step_record(listers, old.uid, name).state
        if position is None and state is State.STARTED and not restart:
            hint = "add `--restart` to stop it"
            yield Problem(f"the step {name} can't be removed while it runs", "spec.flows", hint)
        elif position is not None and state is State.SUCCEEDED:
            path = f"spec.flows[{position}]{first_difference(item, after[position])}"
            yield Problem(f"can't change: the step {name} has completed", path, again)
