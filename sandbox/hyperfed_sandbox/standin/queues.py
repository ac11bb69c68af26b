"""Volcano's queue controller: a queue's state and its counts of PodGroups."""

from collections import Counter

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import phase_of, status_of
from hyperfed_sandbox.standin.plan import Plan, Write

_STATES = {"OpenQueue": "Open", "CloseQueue": "Closing"}


def queue_of(group: Json) -> str:
    return str((group.get("spec") or {}).get("queue") or "default")


def state_of(queue: Json) -> str:
    return str(status_of(queue).get("state") or "Open")


def reconcile_queue(queue: Json | None, groups: list[Json], commands: list[Json]) -> Plan:
    plan = Plan()
    if queue:
        state = state_of(queue)
        for command in commands:
            state = _STATES.get(command.get("action", ""), state)
        if state == "Closing" and not groups:
            state = "Closed"
        counts = Counter((phase_of(group) or "Pending").lower() for group in groups)
        status = {"state": state, **counts}
        if status != {name: value for name, value in status_of(queue).items() if value}:
            plan.then(Write("status", "Queue", queue | {"status": status}))
    return plan.then(*(Write("delete", "Command", command) for command in commands))
