"""Defines what is stored of a flow: a small record of its own, and one for each begun step.

A step moves

    WAITING -> STARTED -> SUCCEEDED | FAILED        or        WAITING -> SKIPPED

and from STARTED back to WAITING for a retry or another round. These classes are the stored format:
a new field needs a default, and no field may change its meaning.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from hyperfed.errors import InvalidError
from hyperfed.flows import Probe
from hyperfed_hub.model.records import Outcome


class State(StrEnum):
    WAITING = "Waiting"
    STARTED = "Started"
    SUCCEEDED = "Completed"
    FAILED = "Failed"
    SKIPPED = "Skipped"

    @property
    def ended(self) -> bool:
        return self not in (State.WAITING, State.STARTED)


@dataclass(frozen=True, slots=True)
class Launch:
    """One workload of a step, and what must be known of it after it is gone."""

    uid: str
    kind: str
    template: str
    at: float
    history: tuple[tuple[str, float], ...] = ()
    """Volcano's phases, each with when it was first seen."""
    suspended: bool = False
    """The flow suspended it, so the flow resumes it."""
    ended: float | None = None
    clusters: tuple[str, ...] = ()
    restarts: int = 0
    pods: dict[str, dict[str, int]] = field(default_factory=dict)
    """By task and phase."""
    probes: tuple[Probe, ...] = ()
    """The probes that its agent runs for the steps that depend on it."""
    passed: tuple[Probe, ...] = ()


@dataclass(frozen=True, slots=True)
class StepRecord:
    state: State = State.WAITING
    run: int = 1
    launches: int = 0
    """How many workloads it has had in all runs. The next one's UID derives from this."""
    latest: Launch | None = None
    began: float | None = None
    """When this run's first workload was made."""
    rounds: int = 0
    """How many rounds of this run are over."""
    retries: int = 0
    """How many retries this run has used."""
    round_retries: int = 0
    message: str = ""
    missed: bool = False
    """It was skipped although nothing failed and it was meant to run, so its flow fails."""

    @property
    def launch(self) -> Launch | None:
        """The latest workload of this run."""
        return None if self.began is None else self.latest

    def in_run(self, run: int) -> "StepRecord":
        """Only a success outlasts its run. So a new run begins with one write, of the flow's."""
        if self.run == run or self.state is State.SUCCEEDED:
            return self
        return StepRecord(run=run, launches=self.launches, latest=self.latest)


@dataclass(frozen=True, slots=True)
class FlowRecord:
    run: int = 1
    outcome: Outcome | None = None
    held: bool = False
    """It was restored from a backup, and starts nothing until it is resumed."""


def retried(record: FlowRecord, name: str) -> FlowRecord:
    if record.outcome is None:
        raise InvalidError(f"jobflow {name} hasn't ended; only a failed flow can be retried")
    if record.outcome.type != "Failed":
        raise InvalidError(f"jobflow {name} has succeeded; `hyperfed rerun` runs it again")
    return FlowRecord(run=record.run + 1)


def restored_flow(record: FlowRecord) -> FlowRecord:
    """Steps may have run since the backup, and been removed again."""
    return record if record.outcome else replace(record, held=True)


def restored_step(record: StepRecord) -> StepRecord:
    """Its workload is held too, and resuming the flow is to release it."""
    if record.state is State.STARTED and record.latest:
        return replace(record, latest=replace(record.latest, suspended=True))
    return record
