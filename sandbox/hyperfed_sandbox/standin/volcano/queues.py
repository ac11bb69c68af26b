"""Simulates Volcano's queue controller, which sets a queue's parent, state and PodGroup counts."""

from collections import Counter
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed_sandbox.standin.objects import annotations, created_at, key_of, phase_of, status_of
from hyperfed_sandbox.standin.plan import Plan, Write

ROOT = "root"
OPENING_SECONDS = 1.5
"""The delay from a queue's creationTimestamp to its opening. That leaves at least 0.5 s."""

_BY_PARENT = "volcano.sh/closed-by-parent"
_SHUT = ("Closing", "Closed")
_COUNTS = ("pending", "inqueue", "running", "unknown", "completed")


def queue_of(group: Json) -> str:
    return str((group.get("spec") or {}).get("queue") or "default")


def state_of(queue: Json) -> str:
    return str(status_of(queue).get("state") or "")


def parent_of(queue: Json) -> str:
    return str((queue.get("spec") or {}).get("parent") or "")


def children_of(name: str, queues: Mapping[str, Json]) -> list[Json]:
    return [queue for queue in queues.values() if parent_of(queue) == name]


def share_of(queue: Json, field: str) -> dict[str, int]:
    """Its `capability`, `deserved` or `guarantee`."""
    listed = (queue.get("spec") or {}).get(field) or {}
    return amounts(listed.get("resource") if field == "guarantee" else listed)


def reconcile_queue(
    name: str, queues: Mapping[str, Json], groups: list[Json], commands: list[Json], now: float
) -> Plan:
    queue = queues.get(name)
    if queue is None:
        return Plan().then(*(Write("delete", "Command", command) for command in commands))
    if not state_of(queue) and now < (opens_at := created_at(queue) + OPENING_SECONDS):
        return Plan(wake_at=opens_at)
    if name != ROOT and not parent_of(queue):
        return Plan().then(Write("patch", "Queue", queue, {"spec": {"parent": ROOT}}))
    shut, by_parent = _is_shut(queue, queues.get(parent_of(queue), {}), commands)
    marked = annotations(queue).get(_BY_PARENT) == "true"
    if by_parent and not marked:
        # First, since admission lets nobody change a queue that is Closing.
        return Plan().then(_mark(queue, "true"))
    state = (
        "Open" if not shut else "Closing" if groups and state_of(queue) != "Closed" else "Closed"
    )
    counts = Counter((phase_of(group) or "Pending").lower() for group in groups)
    kept = {key: value for key, value in status_of(queue).items() if key not in _COUNTS}
    status = kept | {"state": state, **counts}
    plan = Plan()
    if status != {key: value for key, value in status_of(queue).items() if value or key in kept}:
        plan.then(Write("status", "Queue", queue | {"status": status}))
    if marked and not shut:
        plan.then(_mark(queue, "false"))
    return plan.then(*(Write("delete", "Command", command) for command in commands))


def _mark(queue: Json, by_parent: str) -> Write:
    return Write("patch", "Queue", queue, {"metadata": {"annotations": {_BY_PARENT: by_parent}}})


def _is_shut(queue: Json, parent: Json, commands: list[Json]) -> tuple[bool, bool]:
    """Whether it is to take no more work, and whether only because its parent takes none."""
    by_command = state_of(queue) in _SHUT and annotations(queue).get(_BY_PARENT) != "true"
    if state_of(parent) in _SHUT:
        return True, not by_command
    for command in commands:
        if command.get("action") in ("OpenQueue", "CloseQueue"):
            by_command = command["action"] == "CloseQueue" and key_of(queue)[1] != ROOT
    return by_command, False
