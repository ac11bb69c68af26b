"""The placement record: all that the controller has decided about one workload.

One record holds the whole gang, so that a gang commits atomically. A child moves

    WAITING -> [CHECKING ->] CREATING -> CREATED -> ENDED

and back to WAITING with a higher attempt, but never out of ENDED. These classes are the stored
format: a new field needs a default, and no field may change its meaning.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hyperfed.kinds.template import Template


def _look_up(digest: str, info: ValidationInfo) -> Template:
    assert info.context is not None
    template: Template = info.context(digest)
    return template


# Stored as its digest. Whoever reads a record supplies the look-up as the validation context.
StoredTemplate = Annotated[
    Template, PlainValidator(_look_up), PlainSerializer(lambda template: template.digest, str)
]


class Stage(StrEnum):
    WAITING = "Waiting"
    CHECKING = "Checking"
    """Capacity is reserved, and the member is asked whether it would take the child."""
    CREATING = "Creating"
    CREATED = "Created"
    """The member has reported this attempt, so it is never created again."""
    ENDED = "Ended"


@dataclass(frozen=True, slots=True)
class End:
    phase: str
    at: float
    reason: str = ""
    message: str = ""
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True, slots=True)
class Child:
    key: str
    name: str
    group: str
    index: int
    attempt: int
    stage: Stage
    cluster: str
    """Where it is. While it waits: where it last was."""
    template: StoredTemplate
    """As the member gets it, overrides included."""
    source: str
    """The digest of the template before overrides."""
    fixed_source: str
    """The digest of the part of that which can't change in place."""
    share: int | None = None
    revision: int = 0
    hosts: tuple[dict[str, int], ...] = ()
    """For each pod set, how many pods were reserved on each node."""
    member_uid: str = ""
    ran: bool = False
    """Whether any attempt was created."""
    end: End | None = None
    expired: bool = False
    """It has ended, and no object of it is to stay in a member."""

    @property
    def placed(self) -> bool:
        """Whether it holds capacity and quota."""
        return self.stage not in (Stage.WAITING, Stage.ENDED)

    @property
    def issued(self) -> bool:
        """Whether a member may be running it."""
        return self.stage in (Stage.CREATING, Stage.CREATED)


@dataclass(frozen=True, slots=True)
class Tombstone:
    """An attempt that must go. It stays until the agent confirms that nothing of it is left."""

    key: str
    name: str
    attempt: int
    cluster: str
    api_kind: str
    member_uid: str = ""


@dataclass(frozen=True, slots=True)
class Refusal:
    """A member's no. Its agent repeats a dry run of `child`, and the first yes lifts it."""

    child: Child
    message: str
    name_taken: bool = False


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    type: str
    reason: str
    message: str
    at: float


@dataclass(frozen=True, slots=True)
class Placement:
    uid: str
    namespace: str
    children: dict[str, Child] = field(default_factory=dict)
    tombstones: tuple[Tombstone, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    events: tuple[Event, ...] = ()
    spent_attempts: int = 0
    """The highest attempt of any dropped child. New children count on from it."""
    outcome: Outcome | None = None

    def of_group(self, group: str) -> list[Child]:
        return [child for child in self.children.values() if child.group == group]

    def templates(self) -> Iterator[Template]:
        yield from (child.template for child in self.children.values())
        yield from (refusal.child.template for refusal in self.refusals)
