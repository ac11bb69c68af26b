"""Defines a Plan, the writes and Events that a decision returns."""

import math
from dataclasses import dataclass, field
from typing import Literal

from hyperfed.jsontypes import Json


@dataclass(frozen=True, slots=True)
class Write:
    """One request about `obj`.

    `update` and `status` send `obj` whole, so they fail if it has changed since it was read.
    `release` ends a graceful deletion. `patch` merges `body`, and `bind` takes from it the
    `name` of a node and any `annotations` for the pod.
    """

    verb: Literal["create", "update", "status", "patch", "bind", "delete", "release"]
    kind: str
    obj: Json
    body: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Notice:
    """A Kubernetes Event. Saying the same about an object twice in a row records it once."""

    kind: str
    obj: Json
    reason: str
    message: str
    warning: bool = False


@dataclass(slots=True)
class Plan:
    steps: list[list[Write]] = field(default_factory=list)
    """The writes of a step go out together, and only if those before them all succeeded."""
    notices: list[Notice] = field(default_factory=list)
    wake_at: float = math.inf
    """When to decide again even if nothing changes."""
    awaited: set[str] = field(default_factory=set)
    """The UIDs of deleted pods that the next decision must be told of again."""

    def then(self, *writes: Write) -> "Plan":
        if writes:
            self.steps.append(list(writes))
        return self
