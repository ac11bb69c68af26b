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
from hyperfed_hub.model.records import Child, PodFailure, Stage, Tombstone
from hyperfed_hub.model.reports import ChildReport, Presence
from hyperfed_hub.model.text import listed

_REMOVED = (Presence.DELETED, Presence.FENCED)
_SETTLE_SECONDS = 3
"""How long the other pods have to end by themselves, and their clusters to report a disruption."""
_SILENCE_SECONDS = 60
"""How long a cluster has to come back, before its silence is taken for the cause."""


class PodFailures(GangTermination):
    def follow(self) -> None:
        """It must come before children end, because an ended child never runs again."""
        txn = self.txn
        failure = txn.gang.failure or self._new_failure()
        if not failure or txn.held:
            return
        txn.gang = replace(txn.gang, failure=failure)
        reports = self._reports()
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
            # An image that can't take the workdir fails the job with a better reason.
            failed = failed and report.reason != UNSUITED_IMAGE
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
        if silent and (given_up or self.txn.due(failure.at + _SILENCE_SECONDS)):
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
