"""Defines the phases of a job on a member, and helps adapters to read them from a status.

Every kind reports the phase names of Volcano's Job.
"""

from typing import NamedTuple

from hyperfed.jsontypes import Json

ENDS = {"Completed": "Completed", "Failed": "Failed", "Terminated": "Terminated"}
ENDINGS = ENDS | {"Completing": "Completed", "Terminating": "Terminated"}
"""The final phase that each phase leads to, for a job that is deleted before it gets there."""
SUSPENDED = ("Aborting", "Aborted", "Suspended")
"""A job can be resumed from these. Volcano has the first two, and other kinds the last."""


class State(NamedTuple):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""


def by_condition(status: Json, **phases: str) -> State | None:
    """Take condition types with their phases, and return the state of the first that is true."""
    true = {c.get("type"): c for c in status.get("conditions") or () if c.get("status") == "True"}
    for name, phase in phases.items():
        if found := true.get(name):
            return State(phase, found.get("reason") or "", found.get("message") or "")
    return None


def running_if(started: object) -> State:
    return State("Running" if started else "Pending")


def status_of(obj: Json) -> Json:
    return obj.get("status") or {}
