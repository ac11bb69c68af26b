"""The workload kinds that the agent can run."""

from collections.abc import Callable
from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed_agent.core import vcjob
from hyperfed_agent.core.model import Cause, Job, Ref
from hyperfed_agent.core.requests import Errand


@dataclass(frozen=True, slots=True)
class Kind:
    read: Callable[[str, Json], Job]
    explain: Callable[[Job, bool], Errand[list[Cause] | None]]
    job_label: str
    """The label on a pod that holds its job's name."""
    task_label: str


KINDS: dict[Ref, Kind] = {
    vcjob.TYPE: Kind(vcjob.read, vcjob.explain, vcjob.JOB_LABEL, vcjob.TASK_LABEL),
}
