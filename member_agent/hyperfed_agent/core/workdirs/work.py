"""Defines the work that the core asks for to deliver bundles, and how that work can fail."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hyperfed.backoff import doubling
from hyperfed_agent.core.model import Attempt

PATIENCE_SECONDS = 30
"""A failure that repeats for this long is taken to last."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4


class Bundle(NamedTuple):
    """Each namespace has its own, so that a digest alone gives access to nothing."""

    namespace: str
    digest: str


@dataclass(frozen=True, slots=True)
class Download:
    """Complete the bundle's file in the cache, and check its hash."""

    bundle: Bundle


@dataclass(frozen=True, slots=True)
class Transfer:
    """Stream the bundle's file into a pod."""

    bundle: Bundle
    attempt: Attempt
    pod: str
    pod_uid: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Cancel that work. Its outcome must not be passed back."""

    work: Download | Transfer


@dataclass(frozen=True, slots=True)
class Evict:
    bundle: Bundle


Work = Download | Transfer | Stop | Evict


class Gravity(IntEnum):
    PASSING = 0
    LASTING = 1
    """The job should move, or try again later."""
    FINAL = 2
    """The pod's image can't take a bundle."""


class Failure(NamedTuple):
    message: str
    gravity: Gravity = Gravity.PASSING
    forgiven: bool = False
    """It doesn't count against the patience, as when a download got further before it broke."""
    doubts_file: bool = False
    """The cached file may be at fault, and has to be checked again."""


@dataclass(slots=True)
class Tries:
    """The failures in a row of one download, or of the transfers to one pod."""

    failure: Failure | None = None
    count: int = 0
    since: float = 0.0
    due: float = 0.0

    def failed(self, failure: Failure, now: float) -> None:
        if failure.forgiven or not self.failure or self.failure.forgiven:
            self.since = now
        if now - self.since >= PATIENCE_SECONDS:
            failure = failure._replace(gravity=max(failure.gravity, Gravity.LASTING))
        self.failure, self.count = failure, self.count + 1
        self.due = now + doubling(self.count, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
