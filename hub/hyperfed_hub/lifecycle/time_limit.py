"""Fails a workload that has run for as long as its annotation `time-limit` allows."""

from hyperfed_hub.lifecycle.gang_termination import GangTermination
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.text import period


class TimeLimit(GangTermination):
    def enforce(self) -> None:
        txn, limit = self.txn, self.workload.options.time_limit
        txn.running = running = txn.running_time()
        if running.since is None:
            over = running.seconds >= limit
        else:
            over = txn.due(running.since + limit - running.seconds)
            # While the hub or a cluster was away, the job may have finished in time.
            over = over and any(map(self._is_seen_to_run, self.placed()))
        if over:
            self._fail("TimeLimitExceeded", f"it has reached its time limit of {period(limit)}")

    def _is_seen_to_run(self, child: Child) -> bool:
        report = self.report(child)
        return bool(child.runs and self.heard_from(child) and report and report.goes_on)
