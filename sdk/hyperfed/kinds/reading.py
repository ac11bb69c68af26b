"""What placement and agents need to know of a workload, whatever its kind."""

from collections import deque

from hyperfed import marks
from hyperfed.errors import UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kinds import anatomy, phases
from hyperfed.kinds.defined import statuses, stored_outline
from hyperfed.kinds.parts import Component, Part, Path, value_at
from hyperfed.kinds.phases import State
from hyperfed.queries import RunawayError, evaluate
from hyperfed.registry import kind_of

__all__ = ["Part", "Path", "State", "part_of", "parts_of", "phase_of", "root_of", "state_of"]

_runaways: deque[tuple[object, str]] = deque(maxlen=1024)
"""Objects, by UID and outline, whose expressions broke a limit. Each costs that time only once."""


def root_of(obj: Json) -> Component:
    kind = kind_of(obj)
    return stored_outline.root_of(obj) if kind.defined else anatomy.root_of(obj, kind)


def parts_of(obj: Json) -> tuple[Part, ...]:
    """The sets of alike pods. Pure and quick."""
    return tuple(root_of(obj).parts())


def _identity(obj: Json) -> tuple[object, str]:
    return obj["metadata"].get("uid"), obj["metadata"]["annotations"][marks.OUTLINE]


def state_of(obj: Json, *, wait: bool = True) -> State:
    """What the status of a member's object comes to. For a user's kind this may run jq."""
    kind = kind_of(obj)
    if not kind.defined:
        return phases.state_of(obj, kind)
    why = "an expression of its definition breaks a limit"
    if _identity(obj) not in _runaways:
        try:
            return statuses.state_by(stored_outline.outline_of(obj)["status"], obj, wait=wait)
        except RunawayError:
            _runaways.append(_identity(obj))
        except UnavailableError as error:
            why = str(error)
    return State("Pending", "StatusUnreadable", why)


def phase_of(obj: Json) -> str:
    return state_of(obj).phase


def part_of(obj: Json, pod: Json, *, wait: bool = True) -> str:
    """The name of the part that one of the object's pods belongs to, or "" if nothing tells."""
    notes = value_at(pod, ("metadata", "annotations")) or {}
    name: str = notes.get(marks.POD_TASK) or notes.get("volcano.sh/task-spec", "")
    if not name and kind_of(obj).defined:
        name = _selected(obj, pod, wait)
    if name:
        return name
    unmarked = [part.name for part in parts_of(obj) if part.metadata_at is None]
    return unmarked[0] if len(unmarked) == 1 else ""


def _selected(obj: Json, pod: Json, wait: bool) -> str:
    """By the definition's `podSelector`s. A test without a value asks only that there is one."""
    selectors: dict[str, list[list[str]]] = stored_outline.outline_of(obj)["selectors"]
    if _identity(obj) in _runaways:
        return ""
    try:
        paths = (path for tests in selectors.values() for path, _ in tests)
        answers = evaluate(paths, pod, wait=wait)
    except RunawayError:
        _runaways.append(_identity(obj))
        return ""
    except UnavailableError:
        return ""
    found = {path: statuses.as_text(a.first) for path, a in answers.items() if a.first is not None}
    for name, tests in selectors.items():
        if all(path in found and value in (None, found[path]) for path, value in tests):
            return name
    return ""
