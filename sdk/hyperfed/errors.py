"""Defines the errors and warnings that the SDK raises."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    """A fault or a warning about one place in a manifest."""

    message: str
    path: str = ""
    hint: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        text = ": ".join(part for part in (place, self.path, self.message) if part)
        return f"{text} ({self.hint})" if self.hint else text


class HyperfedError(Exception):
    """The base of all of hyperfed's errors. Its text is meant for the user."""


class InvalidError(HyperfedError):
    """The input is refused, and nothing was changed."""

    def __init__(self, problems: str | Iterable[Problem]) -> None:
        self.problems = (Problem(problems),) if isinstance(problems, str) else tuple(problems)
        super().__init__("\n".join(map(str, self.problems)))


class ConfigError(HyperfedError):
    """The settings for reaching a hub, etcd or a member are missing or wrong."""


class NotFoundError(HyperfedError):
    """There is no such object."""


class ConflictError(HyperfedError):
    """The object was changed by someone else since it was read."""


class ExpiredError(HyperfedError):
    """A watch can't resume from so old a resource version. List again."""


class AuthError(HyperfedError):
    """The token is missing, wrong or not allowed to do this."""


class ForbiddenError(AuthError):
    """The token is good, but its roles don't allow this."""


class UnavailableError(HyperfedError):
    """The hub or its store can't be reached. A write may or may not have happened."""


class RateLimitedError(UnavailableError):
    """The client calls too often. Nothing was done, so any call can be repeated."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """How many seconds the hub asks the client to wait."""


class WaitTimeoutError(HyperfedError):
    """The condition didn't come in time."""


class WaitFailedError(HyperfedError):
    """The condition can no longer come."""


class ManifestWarning(UserWarning):
    """A manifest is accepted, but may not do what its author expects."""
