"""Defines the requests that the core makes of the API server, and their replies.

Work that takes several requests is an Action: a generator that yields each Request and is sent its
Reply. Events are handled between the two, so anything may change across a `yield`.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from hyperfed.jsontypes import Json
from hyperfed_agent.core.model import Probe, Ref, Verdict, delayed, rejected

T = TypeVar("T")

_DEFINITE = frozenset({400, 403, 404, 413, 422})


@dataclass(frozen=True, slots=True)
class Request:
    verb: Literal["get", "list", "create", "dry-run", "replace", "patch", "delete", "probe"]
    ref: Ref
    body: Json = field(default_factory=dict, repr=False)
    operations: tuple[Json, ...] = ()
    """The JSON Patch of a patch."""
    uid: str = ""
    """The precondition of a delete."""
    params: Mapping[str, str] | None = None
    """The selectors of a list."""
    propagation: Literal["Background", "Foreground"] = "Background"
    grace_seconds: int | None = None
    """For a pod's delete: overrides its grace period."""
    subresource: str = ""
    """For a patch."""
    probe: Probe | None = field(default=None, repr=False)
    """For a probe: `body` maps pod names to addresses, and the reply's maps them to failures."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    """0 if no answer came."""
    body: Json = field(default_factory=dict, repr=False)
    """The object, or the `details` of a failure."""
    reason: str = ""
    message: str = field(default="", repr=False)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def missing(self) -> bool:
        """The object doesn't exist. A 404 that names nothing says only that its kind is unknown."""
        return self.status == 404 and bool(self.body.get("name"))

    def verdict(self, ref: Ref) -> Verdict:
        """What this failure of a write means for the child that needed it."""
        if self.status == 404 and not self.missing:
            return rejected("NotServed", f"the cluster doesn't serve {ref.api_version} {ref.kind}")
        if self.status in _DEFINITE:
            return rejected(self.reason or "Refused", self.message)
        return delayed(self.reason or "Unavailable", self.message)


Action = Generator[Request, Reply, T]
