"""Reads the parts and the state of a workload of any kind, by asking the kind's adapter."""

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import Component, Part, value_at
from hyperfed.kinds.phases import State
from hyperfed.registry import kind_of


def root_of(obj: Json) -> Component:
    return kind_of(obj).adapter.components(obj)


def parts_of(obj: Json) -> tuple[Part, ...]:
    """Return the object's sets of identical pods. This never runs jq."""
    return tuple(root_of(obj).parts())


def state_of(obj: Json, *, wait: bool = True) -> State:
    """Return the state of a member's object.

    A defined kind may need jq. Without `wait`, that raises NeedsJqError.
    """
    adapter = kind_of(obj).adapter
    return adapter.state(obj) if wait else adapter.state_without_waiting(obj)


def phase_of(obj: Json) -> str:
    return state_of(obj).phase


def part_of(obj: Json, pod: Json, *, wait: bool = True) -> str:
    """Return the name of the part that one of the object's pods belongs to, or "" if unknown."""
    notes = value_at(pod, ("metadata", "annotations")) or {}
    name: str = notes.get(marks.POD_TASK) or notes.get("volcano.sh/task-spec", "")
    if name := name or kind_of(obj).adapter.part_of(obj, pod, wait=wait):
        return name
    unmarked = [part.name for part in parts_of(obj) if part.metadata_at is None]
    return unmarked[0] if len(unmarked) == 1 else ""
