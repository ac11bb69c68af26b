"""Decides whether an object meets the condition of a `wait`, or can no longer meet it."""

from collections.abc import Callable
from dataclasses import dataclass

from hyperfed.errors import InvalidError, WaitFailedError
from hyperfed.registry import CLUSTER, Kind
from hyperfed.resources import Resource

_ENDS = ("Completed", "Failed")
_WORKLOAD_GOALS = (*_ENDS, "Finished", "Pending", "Starting", "Running", "Suspended")
_CLUSTER_GOALS = ("Ready", "Joining", "Disconnected", "Degraded")
_SYNONYMS = dict.fromkeys(("complete", "succeeded", "succeed"), "completed")
"""The conditions that `kubectl wait` takes for a batch Job, a Kubeflow job and a JobFlow."""


@dataclass(frozen=True, slots=True)
class WaitCondition:
    kind: Kind
    name: str
    condition: str | Callable[[Resource], bool]

    @classmethod
    def of(
        cls, kind: Kind, name: str, condition: str | Callable[[Resource], bool]
    ) -> "WaitCondition":
        if callable(condition):
            return cls(kind, name, condition)
        known = _WORKLOAD_GOALS if kind.runs else _CLUSTER_GOALS if kind is CLUSTER else ()
        wanted = _SYNONYMS.get(condition.lower(), condition.lower())
        for candidate in known:
            if candidate.lower() == wanted:
                return cls(kind, name, candidate)
        choice = f"; wait for {', '.join(known)}" if known else ""
        raise InvalidError(f"a {kind.key} has no condition {condition}{choice}")

    def __str__(self) -> str:
        return f"{self.kind.key}/{self.name}"

    def reached(self, resource: Resource) -> bool:
        """Whether the condition is met. Raises WaitFailedError once it never can be."""
        if callable(self.condition):
            return self.condition(resource)
        status = resource.status
        if status.phase == self.condition or (
            self.condition == "Finished" and status.phase in _ENDS
        ):
            return True
        if status.phase in _ENDS:
            raise WaitFailedError(f"{self} ended {status.phase}: {status.conditions[0].message}")
        return False

    def missed(self, last: Resource | None) -> str:
        verb = "meet" if callable(self.condition) else "be"
        goal = getattr(self.condition, "__name__", self.condition)
        text = f"timed out waiting for {self} to {verb} {goal}"
        if last is None or not last.status.phase:
            return text
        waiting = last.status.waiting
        return f"{text}; it is {last.status.phase}" + (f": {waiting.message}" if waiting else "")
