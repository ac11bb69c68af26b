"""Restarts all children of a process group when one of them has to start again.

A *process group* is a HyperJob with the `pytorch` plugin. Its ranks meet once, at the start, so
a single child can't rejoin later.
"""

from dataclasses import replace

from hyperfed import features
from hyperfed_hub.assignments.rendezvous import is_isolated
from hyperfed_hub.lifecycle.gang_termination import GangTermination
from hyperfed_hub.model.records import Child, Stage
from hyperfed_hub.model.text import listed

_MOST_PODS = 8000
"""With two addresses each, their policy is still within what etcd takes."""
_ADDRESS_SECONDS = 1.0
"""Pods get their addresses one by one, and each change is a write in every cluster."""


class GroupRestart(GangTermination):
    def keep(self) -> None:
        txn = self.txn
        self._open_if_needed()
        self._note_addresses()
        if txn.held or txn.gang.doomed_since is not None:
            return
        for child in self.in_stage(Stage.CREATING):
            # It was adopted and then deleted, and only placing it gives it its ranks.
            if child.seat is None:
                self._restart(child)
        if not self.workload.torch:
            return
        if self.in_stage(Stage.ENDED):
            self._give_up()
        elif self.placed() and (cause := self._restart_cause()):
            for child in self.placed():
                self._restart(child)
                text = f"starts again with the whole process group, since {cause}"
                txn.note("Regrouped", text, child.name, warning=True)

    def _open_if_needed(self) -> None:
        """Drop all NetworkPolicies if ours can't be made. Volcano's alone would block siblings."""
        txn, placed = self.txn, self.placed()
        if not any(is_isolated(child) and child.stage is Stage.CHECKING for child in placed):
            return
        members = (self.members[child.cluster] for child in placed if self.heard_from(child))
        old = [m.spec.name for m in members if features.NETWORK_POLICIES not in m.info.features]
        why = f"upgrade the agent of {listed(old)}" if old else ""
        pods, clusters = sum(c.template.pods for c in placed), {c.cluster for c in placed}
        if pods > _MOST_PODS and len(clusters) > 1:
            why = f"a policy can't name more than {_MOST_PODS:,} pods of several clusters"
        for child in placed if why else ():
            if (rank_info := child.seat) and rank_info.meeting:
                rank_info = replace(rank_info, meeting=replace(rank_info.meeting, isolated=False))
                txn.put(replace(child, seat=rank_info))
        if why:
            text = f"any pod may connect to this attempt; {why}"
            txn.note("NoNetworkPolicy", text, warning=True)

    def _note_addresses(self) -> None:
        txn = self.txn
        changed = [
            replace(child, addresses=addresses)
            for child in filter(is_isolated, self.placed())
            if (report := self.report(child)) and report.addresses is not None
            if (addresses := report.addresses[: 2 * child.template.pods]) != child.addresses
        ]
        if changed and txn.due(txn.gang.addressed_at + _ADDRESS_SECONDS):
            txn.gang = replace(txn.gang, addressed_at=txn.now)
            for child in changed:
                txn.put(child)

    def _restart_cause(self) -> str:
        children = self.txn.children.values()
        oldest = min(child.attempt for child in self.placed())
        if apart := [c.name for c in children if not c.placed or c.attempt != oldest]:
            return f"{listed(apart)} must"
        for group in self.workload.groups.values():
            own = [child for child in children if child.group == group.name]
            shares = sum(child.share or 0 for child in own)
            if len(own) < group.replicas or (group.auto and own and shares < group.divided_pods):
                return f"part of {group.name} is missing"
        return ""

    def _is_unsent(self, child: Child) -> bool:
        """Whether its attempt began in this transaction, so that no agent has heard of it."""
        stored = self.txn.base.children.get(child.key)
        return child.stage is Stage.CREATING and not (stored and stored.attempt == child.attempt)

    def _restart(self, child: Child) -> None:
        txn = self.txn
        waiting = txn.requeue(
            replace(child, stage=Stage.CHECKING) if self._is_unsent(child) else child
        )
        txn.put(replace(waiting, keeps_room=True, hosts=child.hosts))

    def _give_up(self) -> None:
        """A child that has ended never runs again, so a new attempt would wait for it in vain."""
        txn = self.txn
        for child in filter(self._is_unsent, self.placed()):
            self._restart(child)
        # Until an attempt is gone, its success can still be reported.
        leaving = {tombstone.key for tombstone in txn.tombstones if tombstone.blocks}
        again = [
            c.name for c in self.in_stage(Stage.WAITING, Stage.CHECKING) if c.key not in leaving
        ]
        if again and not self.workload.options.suspend:
            ended = listed(child.name for child in self.in_stage(Stage.ENDED))
            text = f"stopped, since {listed(again)} can't start again without {ended}"
            self._stop("ProcessGroupEnded", text, txn.now)
