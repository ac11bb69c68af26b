"""Indexes a flow's records, so that a question about one step needn't visit the others."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from hyperfed.flows import Flow
from hyperfed_hub.flows.records import FlowRecord, StepRecord

_UNTOUCHED = StepRecord()


class Progress:
    """Make a new one when the flow or its own record changes."""

    def __init__(self, flow: Flow, record: FlowRecord, stored: Mapping[str, StepRecord]) -> None:
        self.flow, self.record = flow, record
        self.stored = dict(stored)
        """Also of steps that an edit has removed."""
        self.targets = {
            name: Counter(self.of(target).state for target in step.targets)
            for name, step in flow.steps.items()
        }
        """How many of a step's targets are in each state."""
        self.unfinished = {name for name in flow.steps if not self.of(name).state.ended}
        self._neighbours: defaultdict[str, list[str]] = defaultdict(list)
        for step in flow.steps.values():
            self._neighbours[step.same_cluster_as].append(step.name)

    def of(self, name: str) -> StepRecord:
        return self.stored.get(name, _UNTOUCHED).in_run(self.record.run)

    def put(self, name: str, record: StepRecord) -> None:
        before = self.of(name).state
        self.stored[name] = record
        after = self.of(name).state
        for dependent in self.flow.dependents.get(name, ()) if after is not before else ():
            self.targets[dependent][before] -= 1
            self.targets[dependent][after] += 1
        if after.ended:
            self.unfinished.discard(name)
        elif name in self.flow.steps:
            self.unfinished.add(name)

    def affected_by(self, name: str) -> list[str]:
        return [name, *self.flow.dependents.get(name, ()), *self._neighbours.get(name, ())]
