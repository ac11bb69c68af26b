"""Handles children that someone has suspended in their member clusters, where they can resume."""

from dataclasses import replace

from hyperfed.kinds.phases import SUSPENDED
from hyperfed.kueue.children import QUEUE_LABEL
from hyperfed_hub.lifecycle.gang_termination import GangTermination
from hyperfed_hub.lifecycle.kueue import is_under_kueue
from hyperfed_hub.model.records import Child, Stage, changed
from hyperfed_hub.model.reports import ChildReport, KueueState, Presence
from hyperfed_hub.model.text import listed


class MemberSuspension(GangTermination):
    def follow(self) -> None:
        txn = self.txn
        for child in self.in_stage(Stage.CREATED):
            if (report := self.report(child)) and report.presence is Presence.PRESENT:
                self._follow(child, report)
        suspended = [child for child in self.placed() if child.suspended_since is not None]
        needed = bool(suspended) and not self._can_do_without(suspended)
        if txn.gang.suspended and not needed:
            # Their start timeout begins only now.
            for child in self.in_stage(Stage.WAITING):
                txn.put(replace(child, since=txn.now))
        txn.gang = changed(txn.gang, suspended=needed)
        if needed and not txn.held:
            self._withdraw_the_rest(suspended)

    def _can_do_without(self, suspended: list[Child]) -> bool:
        """Children that are still waiting can take their place, except in a process group."""
        if self.workload.torch:
            return self._has_minimum_without(suspended)

        def may_run(child: Child) -> bool:
            return self._available(child) if child.end else child.suspended_since is None

        return self._availability(may_run, unrecorded=True).meets(self._minimum)

    def _follow(self, child: Child, report: ChildReport) -> None:
        txn, known = self.txn, child.suspended_since is not None
        if is_under_kueue(child, report):
            # Kueue owns the job's `suspend`, and would undo anyone else's.
            unchanged = known and not report.kueue and report.phase in SUSPENDED
            suspended = report.kueue is KueueState.DEACTIVATED or unchanged
        else:
            # An older agent reports no Workload, but the label shows what the job waits for.
            queued = QUEUE_LABEL in child.template.labels and not (child.started or known)
            suspended = report.phase in SUSPENDED and not (queued and report.phase == "Suspended")
        if suspended and not known:
            txn.put(replace(child, suspended_since=txn.now, breach=None, lapsed=False))
            txn.note("Suspended", f"was suspended in {child.cluster}", child.name)
        elif known and not suspended:
            resumed = replace(child, suspended_since=None, started=False, was_healthy=False)
            txn.put(replace(resumed, since=txn.now))
            txn.note("Resumed", f"goes on in {child.cluster}", child.name)

    def _withdraw_the_rest(self, suspended: list[Child]) -> None:
        txn = self.txn
        rest = [c for c in txn.children.values() if c.uses_capacity and c.suspended_since is None]
        since = min(child.suspended_since or 0 for child in suspended)
        if rest and txn.due(since + max(self.options(c).termination_delay for c in rest)):
            names = listed(child.name for child in suspended)
            txn.withdraw(rest, "Suspended", f"removed until {names} is resumed in its cluster")
