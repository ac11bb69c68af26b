"""Fails a workload when one of its pods fails, for the annotation `on-pod-failure: Fail`.

The ranks of a training job also fail when a peer is evicted or loses its node, and they exit just
as they do for a bug. So a failure counts only if nothing has disrupted the attempt. Otherwise the
workload is recycled.

Kubernetes may notice a lost node later than the peers do. The other pods are therefore stopped
first, and the failure counts once they are gone, since a lost node confirms no deletion.
"""

from collections import defaultdict
from dataclasses import replace

from hyperfed.bundles.delivery import UNSUITED_IMAGE
from hyperfed.kinds import phases
from hyperfed_hub.lifecycle.gang_termination import GangTermination
from hyperfed_hub.lifecycle.observation import Observation
from hyperfed_hub.model.records import Child, PodFailure, Stage, Tombstone, changed
from hyperfed_hub.model.reports import ChildReport, KueueState, Presence
from hyperfed_hub.model.text import listed

_REMOVED = (Presence.DELETED, Presence.FENCED)
_OWN_REASONS = (UNSUITED_IMAGE, "DeadlineExceeded")
"""These fail a job anyway, and say better why."""
_SETTLE_SECONDS = 3
"""How long the other pods have to end by themselves, and their clusters to report a disruption."""
_SILENCE_SECONDS = 60
"""How long a cluster has to come back, before its silence is taken for the cause."""


class PodFailures(GangTermination):
    def follow(self) -> bool:
        """Return whether a pod has failed. No child may end as failed then, since that is final."""
        txn = self.txn
        if not (failure := txn.gang.failure or self._new_failure()):
            return False
        # What a member has stopped is queued again, or waits there, as in any job.
        stopped = any(_is_stopped_by_member(*pair) for pair in self._reports())
        txn.gang = changed(txn.gang, failure=None if stopped else failure)
        if not (stopped or txn.held):
            self._decide(failure)
        return True

    def note_changes(self) -> None:
        """Remember what the other steps have withdrawn, since its peers may fail much later."""
        txn = self.txn
        before = [child for child in txn.base.children.values() if child.issued]
        attempts = {child.key: child.attempt for child in txn.children.values()}
        gone = [child for child in before if attempts.get(child.key) != child.attempt]
        peer = next((child.name for child in gone if child.stage is Stage.CREATED), "")
        peer = (txn.gang.withdrawn_peer or peer) if len(gone) < len(before) else ""
        txn.gang = changed(txn.gang, withdrawn_peer=peer)
        if txn.gang.failure and txn.result() is not txn.base:
            txn.due(txn.now + _SETTLE_SECONDS)

    def _decide(self, failure: PodFailure) -> None:
        txn, reports = self.txn, self._reports()
        if disruption := self._disruption(failure):
            self._recover(f"{failure.cause}, and {disruption}")
        elif not self.placed():
            self._fail_once_gone(failure)
        elif len(reports) == len(self.placed()) and all(
            report.phase in phases.ENDS for _, report in reports
        ):
            # Each child ends as it is, and keeps its pods.
            for child, _ in reports:
                Observation(txn, self.members).observe(child)
            self._fail("PodFailed", failure.cause)
        elif not self._silent_clusters(failure) and txn.due(failure.at + _SETTLE_SECONDS):
            txn.gang = replace(txn.gang, failure=replace(failure, nodes=self._nodes()))
            for child in self.placed():
                txn.put(replace(txn.requeue(child), keeps_room=True, hosts=child.hosts))
                txn.note("PodFailed", f"stopped, since {failure.cause}", child.name, warning=True)

    def _reports(self) -> list[tuple[Child, ChildReport]]:
        issued = self.in_stage(Stage.CREATING, Stage.CREATED)
        reports = ((child, self.report(child)) for child in filter(self.heard_from, issued))
        return [(child, r) for child, r in reports if r and r.presence is Presence.PRESENT]

    def _new_failure(self) -> PodFailure | None:
        for child, report in self._reports():
            failed = report.phase == "Failed" or report.total("failed")
            failed = failed and report.reason not in _OWN_REASONS
            if failed and phases.ENDINGS.get(report.phase) != "Completed":
                return PodFailure(self.txn.now, f"a pod of {child.name} failed in {child.cluster}")
        return None

    def _nodes(self) -> dict[str, tuple[str, ...]]:
        """The nodes of the pods that haven't ended, by cluster."""
        nodes = defaultdict[str, tuple[str, ...]](tuple)
        for child, report in self._reports():
            nodes[child.cluster] += tuple(report.usage)
        return dict(nodes)

    def _silent_clusters(self, failure: PodFailure) -> list[str]:
        stopping = (tombstone for tombstone in self.txn.tombstones if tombstone.at >= failure.at)
        attempts: list[Child | Tombstone] = [*self.placed(), *stopping]
        return [about.cluster for about in attempts if not self.heard_from(about)]

    def _disruption(self, failure: PodFailure) -> str:
        if peer := self.txn.gang.withdrawn_peer:
            return f"{peer} has been withdrawn"
        for child, report in self._reports():
            if report.disrupted:
                return f"{child.cluster} has evicted or deleted a pod of {child.name}"
        for child in self.placed():
            if (last := self.report(child)) and last.presence in _REMOVED:
                return f"{child.name} was removed in {child.cluster}"
        for cluster, names in (failure.nodes or self._nodes()).items():
            if (member := self.members.get(cluster)) and member.ready:
                nodes = member.nodes
                if down := [name for name in names if not (name in nodes and nodes[name].ready)]:
                    return f"node {down[0]} of {cluster} isn't ready"
        silent = self._silent_clusters(failure)
        given_up = any(stone.abandoned and stone.at >= failure.at for stone in self.txn.tombstones)
        members = filter(None, map(self.members.get, silent))
        since = min((failure.at, *(member.silent_since or failure.at for member in members)))
        if silent and (given_up or self.txn.due(since + _SILENCE_SECONDS)):
            return f"{listed(silent)} doesn't answer"
        return ""

    def _recover(self, cause: str) -> None:
        txn = self.txn
        if self.workload.torch and self.in_stage(Stage.ENDED):
            self._fail("PodFailed", cause)
            return
        txn.gang = replace(txn.gang, failure=None)
        unfinished = [child for child in txn.children.values() if child.uses_capacity]
        self._recycle_children(unfinished, cause, alone=False)

    def _fail_once_gone(self, failure: PodFailure) -> None:
        leaving = any(tombstone.blocks for tombstone in self.txn.tombstones)
        if not leaving or self.txn.due(failure.at + self.workload.options.start_timeout):
            self._fail("PodFailed", failure.cause)


def _is_stopped_by_member(child: Child, report: ChildReport) -> bool:
    """Not if it has a failed pod itself, for which its own policy may have aborted it."""
    by_kueue = report.kueue in (KueueState.EVICTED, KueueState.DEACTIVATED)
    suspended = child.started and report.phase in phases.SUSPENDED
    return (by_kueue or suspended) and report.goes_on and not report.total("failed")
