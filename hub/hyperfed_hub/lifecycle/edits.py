"""What follows from edits to a workload, and from a cluster being drained."""

from dataclasses import replace

from hyperfed_hub.lifecycle.context import WorkloadStep
from hyperfed_hub.model.records import Child, Refusal, Stage
from hyperfed_hub.model.reports import Presence
from hyperfed_hub.placement.request import added_pods, wanted_share


class Edits(WorkloadStep):
    def follow(self) -> None:
        draft, workload = self.draft, self.workload
        for child in list(draft.children.values()):
            self._follow(child)
        if workload.options.suspend:
            draft.withdraw(draft.children.values(), "Suspended", "removed until the job is resumed")
        self._drain()
        draft.refusals = [refusal for refusal in draft.refusals if self._stands(refusal)]

    def _follow(self, child: Child) -> None:
        draft, group = self.draft, self.workload.groups.get(child.group)
        if not (group and (wanted := wanted_share(group, child))):
            draft.drop(child)
            draft.note("Removed", "no longer part of the job", child.name)
            return
        (share,) = wanted
        source = group.variant(child.index, share)
        if child.stage is Stage.ENDED or (child.source, child.share) == (source.digest, share):
            return
        if not child.issued:
            waiting = draft.requeue(child) if child.placed else child
            draft.put(replace(waiting, source=source.digest, share=share))
        elif child.fixed_source != source.fixed_digest:
            draft.withdraw([child], "Replaced", "its template was edited")
        else:
            local = self.local(group, child.index, child.cluster, share) or source
            # Growth needs room and quota, so it is the scheduler's to grant.
            if not any(pod_set.pods for pod_set in added_pods(child, local)):
                draft.revise(child, local, source, share)

    def _drain(self) -> None:
        draft = self.draft
        drained = {c.cluster for c in draft.children.values() if c.placed and self._draining(c)}
        for cluster in sorted(drained):
            there = [child for child in draft.children.values() if child.cluster == cluster]
            draft.withdraw(there, "Drained", f"{cluster} is being drained")
        if drained:
            draft.keep_whole(self.workload, "Drained")

    def _draining(self, child: Child) -> bool:
        member = self.members.get(child.cluster)
        # Evicting a cluster that still answers needn't leave two copies.
        return member is not None and (member.spec.draining or member.spec.evicted & member.ready)

    def _stands(self, refusal: Refusal) -> bool:
        child, group = refusal.child, self.workload.groups.get(refusal.child.group)
        report = self.report(child)
        if report and report.presence is Presence.ACCEPTED:
            return False
        if not (group and (wanted := wanted_share(group, child))) or self.workload.options.suspend:
            return False
        current = self.draft.children.get(child.key)
        if current and current.stage in (Stage.CREATED, Stage.ENDED):
            return False
        return self.local(group, child.index, child.cluster, *wanted) == child.template
