"""Reads every kind that users add with a Karta definition.

The definition's jq expressions run once, when an object is applied. What they find is stored on
the object as its outline, so the scheduler and the agents never need the definition itself.
"""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hyperfed import marks
from hyperfed.errors import UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.defined import statuses, stored_outline
from hyperfed.kinds.kubeflow.adapter import replica_statuses
from hyperfed.kinds.parts import Component, Part
from hyperfed.kinds.phases import State
from hyperfed.queries import RunawayError, evaluate

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema

_runaways: deque[tuple[object, str]] = deque(maxlen=1024)
"""The UID and outline of each object whose expressions broke a limit. They aren't run again."""


def _identity(obj: Json) -> tuple[object, str]:
    return obj["metadata"].get("uid"), obj["metadata"]["annotations"][marks.OUTLINE]


def _state(obj: Json, *, wait: bool) -> State:
    why = "an expression of its definition breaks a limit"
    if _identity(obj) not in _runaways:
        try:
            return statuses.state_by(stored_outline.outline_of(obj)["status"], obj, wait=wait)
        except RunawayError:
            _runaways.append(_identity(obj))
        except UnavailableError as error:
            why = str(error)
    return State("Pending", "StatusUnreadable", why)


class DefinedAdapter(KindAdapter):
    autoscalable = True
    # A definition doesn't say in which order pods come and go. With this and `deferred`, only
    # the pods that exist are judged.
    winds_down = True

    def schema(self) -> "Schema":
        from hyperfed.kinds.defined.validation import SCHEMA

        return SCHEMA

    def components(self, obj: Json) -> Component:
        return stored_outline.root_of(obj)

    def state(self, obj: Json) -> State:
        return _state(obj, wait=True)

    def state_without_waiting(self, obj: Json) -> State:
        return _state(obj, wait=False)

    def part_of(self, obj: Json, pod: Json, *, wait: bool) -> str:
        """Apply the definition's `podSelector`s. One without a value passes on any value."""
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
        found = {
            path: statuses.as_text(a.first) for path, a in answers.items() if a.first is not None
        }
        for name, tests in selectors.items():
            if all(path in found and value in (None, found[path]) for path, value in tests):
                return name
        return ""

    def ended_pods(self, obj: Json) -> Mapping[str, Json]:
        # Kubeflow's further kinds, such as XGBoostJob, count as its built-in ones do.
        return replica_statuses(obj) if obj["apiVersion"].startswith("kubeflow.org/") else {}

    def is_service(self, obj: Json) -> bool:
        states = stored_outline.outline_of(obj)["status"].get("statusMappings")
        return bool(states) and not states.get("completed")

    def deferred(self, spec: Json, part: Part) -> bool:
        return True
