"""Saves a batch Job's finished completions in its record, so that a new attempt can skip them."""

from hyperfed.kinds.batch.progress import Progress
from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.model.records import Child, Finished, Tombstone

_SAVE_SECONDS = 30
"""While it runs, the record only matters if its cluster is lost and the hub restarts too."""


class JobProgress(WorkloadContext):
    def collect(self) -> None:
        """Call this before tombstones are confirmed, since their last reports have final counts."""
        txn, workload = self.txn, self.workload
        if not workload.kind.adapter.keeps_progress or txn.outcome:
            return
        template = workload.groups[""].template
        if "completions" not in template.spec:
            return  # Its first success would end the next attempt before it began.
        source = template.fixed_digest
        txn.finished = {c: f for c, f in txn.finished.items() if f.fixed_source == source}
        attempts: list[Child | Tombstone] = [*self.placed(), *txn.tombstones]
        keys = {*txn.children, *(tombstone.key for tombstone in txn.tombstones)}
        copy = len(keys) > 1 or any(entry.copy for entry in txn.finished.values())
        for about in attempts:
            report, known = self.report(about), txn.finished.get(about.cluster)
            if not (report and any(report.progress) and about.fixed_source == source):
                continue
            progress = Progress.union([report.progress, *([known.progress] if known else [])])
            runs = isinstance(about, Child) and report.goes_on and self.heard_from(about)
            if not known or (
                progress != known.progress and (not runs or txn.due(known.at + _SAVE_SECONDS))
            ):
                entry = Finished(progress, source, txn.now, copy)
                txn.finished = txn.finished | {about.cluster: entry}
