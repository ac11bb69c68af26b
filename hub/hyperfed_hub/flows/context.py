"""Defines what a flow reads besides its own records: templates, and its steps' workloads."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Protocol

from hyperfed.flows import Probe
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.annotations import read_options
from hyperfed.registry import HYPERJOB
from hyperfed_hub.lifecycle import probing, task_counts
from hyperfed_hub.model.records import Placement


@dataclass(frozen=True, slots=True)
class Job:
    """A step's workload. Its status may lag behind its placement."""

    object: Json
    placement: Placement
    status: Json

    @property
    def phase(self) -> str:
        outcome = self.placement.outcome
        phase: str = outcome.type if outcome else self.status.get("phase", "Pending")
        return phase

    @property
    def volcano_phase(self) -> str:
        """A step that splits has no VCJob of its name, and takes the nearest of their phases."""
        children, outcome = self.placement.children.values(), self.placement.outcome
        if outcome:
            ends = {child.end.phase for child in children if child.end} - {"Completed"}
            return ends.pop() if outcome.type == "Failed" and len(ends) == 1 else outcome.type
        phase = self.status.get("state", {}).get("phase", "Pending")
        if self.object["kind"] == HYPERJOB.name:
            phase = "Running" if self.phase == "Running" else "Pending"
        return str(phase)

    @property
    def clusters(self) -> tuple[str, ...]:
        children = self.placement.children.values()
        return tuple(sorted({c.cluster for c in children if c.cluster and (c.issued or c.end)}))

    @property
    def suspended(self) -> bool:
        return read_options(self.object["metadata"].get("annotations")).suspend

    def why_not_passed(self, probe: Probe) -> str:
        """Why it hasn't passed the probe. Empty if it has."""
        return probing.why_not_passed(probe, self.placement, self.status)

    @property
    def pods(self) -> dict[str, dict[str, int]]:
        """By task and phase."""
        entries = {(c.get("group", ""), c["index"]): c for c in self.status.get("children", ())}
        tasks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for child in self.placement.children.values():
            entry = entries.get((child.group, child.index), {})
            for task, counts in task_counts.of(child, entry).items():
                tasks[task].update({state.title(): count for state, count in counts.items()})
        return {name: dict(counts) for name, counts in tasks.items()}


class FlowContext(Protocol):
    def job(self, uid: str) -> Job | None: ...

    def template(self, namespace: str, name: str) -> Json | None: ...

    def objection(self, workload: Json) -> str:
        """Why the hub wouldn't store it as a new object, if it wouldn't."""

    def lingering(self, uid: str) -> list[str]:
        """The clusters in touch that are still removing a deleted workload's children."""
