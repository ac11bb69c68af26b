"""Takes what a batch Job has finished from its members' reports into its record."""

from hyperfed.kinds.progress import Progress
from hyperfed.registry import BATCH_JOB
from hyperfed_hub.lifecycle.context import WorkloadStep
from hyperfed_hub.model.records import Child, Finished, Tombstone

_SAVE_SECONDS = 30
"""While it runs, the record only matters if its cluster is lost and the hub restarts too."""


class Tally(WorkloadStep):
    def collect(self) -> None:
        """It comes before tombstones are confirmed, whose last reports have the final word."""
        draft, workload = self.draft, self.workload
        if workload.kind is not BATCH_JOB or draft.outcome:
            return
        template = workload.groups[""].template
        if "completions" not in template.spec:
            return  # Its first success would end the next attempt before it began.
        source = template.fixed_digest
        draft.finished = {c: f for c, f in draft.finished.items() if f.fixed_source == source}
        attempts: list[Child | Tombstone] = [*self.placed(), *draft.tombstones]
        keys = {*draft.children, *(stone.key for stone in draft.tombstones)}
        copy = len(keys) > 1 or any(entry.copy for entry in draft.finished.values())
        for about in attempts:
            report, known = self.report(about), draft.finished.get(about.cluster)
            if not (report and any(report.progress) and about.fixed_source == source):
                continue
            progress = Progress.union([report.progress, *([known.progress] if known else [])])
            runs = isinstance(about, Child) and report.goes_on and self.heard_from(about)
            if not known or (
                progress != known.progress and (not runs or draft.due(known.at + _SAVE_SECONDS))
            ):
                entry = Finished(progress, source, draft.now, copy)
                draft.finished = draft.finished | {about.cluster: entry}
