"""Decides when a workload may end before all its children have run, and words the reason."""

from collections.abc import Collection
from typing import NamedTuple

from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.records import Child, Gang, Outcome

MIN_SUCCESS_REACHED = "MinSuccessReached"


class Skip(NamedTuple):
    reason: str
    message: str


def reached_min_success(workload: Workload, children: Collection[Child]) -> bool:
    if not (wanted := workload.options.min_success):
        return False
    return sum(bool(child.end and child.end.phase == "Completed") for child in children) >= wanted


def has_enough(workload: Workload, children: Collection[Child]) -> bool:
    """Whether `min-success` is reached, and no child that has run still waits to run again."""
    again = (child.ran and not (child.end or child.placed) for child in children)
    return reached_min_success(workload, children) and not any(again)


def why_skipped(outcome: Outcome, gang: Gang) -> Skip:
    if outcome.reason == MIN_SUCCESS_REACHED:
        return Skip(MIN_SUCCESS_REACHED, "never started, since min-success was reached")
    if outcome.type != "Completed":
        return Skip("WorkloadFailed", "never started, since the workload failed")
    if gang.doomed_since is not None:
        return Skip("ProcessGroupEnded", "never started, since its process group had ended")
    # Only in a record that an earlier hub ended.
    return Skip("NoRoom", "never started, since the others ended before it found room")
