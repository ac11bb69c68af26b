"""Brings a placement record in line with the members' reports and the user's edits.

Only this module ends a child or takes its place away; giving places is the scheduler's part.
Reports come before edits, so a child that has finished is never replaced, moved or suspended.
Where there is no report, nothing follows: silence is no statement.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from hyperfed.kinds import vcjob
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group, Workload
from hyperfed_hub.adoption import Adoption
from hyperfed_hub.catalog import Catalog
from hyperfed_hub.demand import added_pods, minimum_children, settled_children
from hyperfed_hub.draft import Draft
from hyperfed_hub.gang import GangTermination
from hyperfed_hub.loss import ClusterLoss
from hyperfed_hub.member import Member
from hyperfed_hub.overrides import OverrideError
from hyperfed_hub.records import Child, End, Outcome, Placement, Refusal, Stage
from hyperfed_hub.reports import ChildReport, Presence
from hyperfed_hub.steps import Step, WorkloadStep
from hyperfed_hub.wording import counted, listed

_REFUSED = (Presence.REJECTED, Presence.NAME_TAKEN)
_OUTCOME_UNKNOWN = "OutcomeUnknown"


class Advanced(NamedTuple):
    placement: Placement | None
    """None once nothing is left of a deleted workload."""
    wake: float | None = None
    """When to look again, if nothing else happens."""


def advance(
    workload: Workload | None,
    placement: Placement,
    catalog: Catalog,
    members: Mapping[str, Member],
    now: float,
) -> Advanced:
    """`workload` is None once it is deleted."""
    draft = Draft(placement, now)
    step = _Reports(draft, members)
    if workload is None:
        for child in list(draft.children.values()):
            draft.drop(child)
        draft.refusals = []
    step.confirm_tombstones()
    if workload is None:
        return Advanced(draft.result() if draft.tombstones else None)
    if not draft.outcome:
        _follow(draft, workload, catalog, members)
    for child in list(draft.children.values()):
        if (expiry := _expiry(workload, child)) is not None and draft.due(expiry):
            draft.bury(child)
            draft.put(replace(child, expired=True))
    return Advanced(draft.result(), draft.wake)


def _follow(
    draft: Draft, workload: Workload, catalog: Catalog, members: Mapping[str, Member]
) -> None:
    context = draft, members, workload, catalog
    reports, adoption = _Reports(draft, members), Adoption(*context)
    adoption.adopt()
    for child in list(draft.children.values()):
        reports.observe(child)
    if draft.held:
        adoption.end_hold()
    if not draft.held:
        _Edits(*context).follow()
    reports.settle_checks()
    gang = GangTermination(*context)
    if draft.children:
        ClusterLoss(*context).run()
        gang.run()
    gang.release()
    if not draft.held:
        _conclude(draft, workload)


def _expiry(workload: Workload, child: Child) -> float | None:
    group = workload.groups.get(child.group)
    if not (group and child.end) or group.ttl is None or child.expired:
        return None
    # Volcano keeps an aborted job, since it can be resumed.
    return None if child.end.phase == "Aborted" else child.end.at + group.ttl


def wanted_share(group: Group | None, child: Child) -> tuple[int | None] | None:
    """The share that the manifest now gives a child, or None if it has no such child."""
    if group is None or not group.replicas:
        return None
    if not group.open:
        return (group.shares[child.index],) if child.index < group.replicas else None
    if group.auto and child.share is None:
        # It is from before the group was split, and starts from the size that it has.
        divided = group.template.pod_sets()[group.divided_task].name
        return (next((s.pods for s in child.template.pod_sets() if s.name == divided), 0) or 1,)
    return (child.share,)


class _Reports(Step):
    def confirm_tombstones(self) -> None:
        draft = self.draft
        for stone in list(draft.tombstones):
            report, child = self.report(stone), draft.children.get(stone.key)
            if stone.cluster not in self.members:
                # The cluster was removed, so nobody is left to confirm it.
                draft.tombstones.remove(stone)
            if report is None:
                continue
            # A success that raced the withdrawal wins, until the next attempt is issued.
            waits = child and child.stage is Stage.WAITING and child.attempt == stone.attempt + 1
            if child and waits and vcjob.ENDINGS.get(report.phase) == "Completed":
                self._end(replace(child, attempt=stone.attempt, expired=True), report, "Completed")
            if report.presence is Presence.GONE:
                draft.tombstones.remove(stone)

    def observe(self, child: Child) -> None:
        report = self.report(child) if child.placed else None
        if report is None:
            return
        if report.presence in _REFUSED and child.stage is not Stage.CREATED:
            self._refused(child, report)
        elif not child.issued:
            return
        elif report.presence in (Presence.FENCED, Presence.GONE) or (
            self.draft.held and report.presence is not Presence.PRESENT
        ):
            self._lapsed(child, report)
        elif report.presence is Presence.VANISHED:
            text = f"it went from {child.cluster} while no agent watched, and is not run again"
            self._end(child, report, "Failed", _OUTCOME_UNKNOWN, text)
        elif report.presence is Presence.DELETED:
            self._deleted(replace(child, member_uid=report.member_uid, ran=True), report)
        elif report.presence is Presence.PRESENT:
            if child.stage is Stage.CREATING:
                child = replace(child, stage=Stage.CREATED, member_uid=report.member_uid, ran=True)
                self.draft.put(child := replace(child, since=self.draft.now))
                self.draft.note(
                    "Created", f"attempt {child.attempt} in {child.cluster}", child.name
                )
            if phase := vcjob.ENDS.get(report.phase):
                self._end(child, report, phase, report.reason, report.message)

    def _lapsed(self, child: Child, report: ChildReport) -> None:
        """The agent stopped it by its fence, or a record from a backup is behind the times."""
        if phase := vcjob.ENDS.get(report.phase):
            self._end(replace(child, expired=report.presence is Presence.GONE), report, phase)
            return
        self.draft.requeue(replace(child, member_uid=report.member_uid or child.member_uid))
        if report.presence is Presence.FENCED:
            text = f"the agent of {child.cluster} stopped it, having lost the hub; it queues again"
            self.draft.note("Fenced", text, child.name, warning=True)
        else:
            self.draft.note(
                "Missing", f"{child.cluster} no longer has it", child.name, warning=True
            )

    def _refused(self, child: Child, report: ChildReport) -> None:
        name_taken = report.presence is Presence.NAME_TAKEN
        message = f"refused {child.name}: {report.message}"
        known = any(
            (r.child.cluster, r.child.group, r.name_taken) == (child.cluster, child.group, False)
            for r in self.draft.refusals
        )
        if not known:
            self.draft.refusals.append(Refusal(replace(child, hosts=()), message, name_taken))
            self.draft.note("Refused", f"{child.cluster} {message}", warning=True)
        self.draft.requeue(child, bury=False)

    def _deleted(self, child: Child, report: ChildReport) -> None:
        if phase := vcjob.ENDINGS.get(report.phase):
            self._end(child, report, phase)
            return
        waiting = self.draft.requeue(child)
        text = f"someone deleted it in {child.cluster}; it runs again as attempt {waiting.attempt}"
        self.draft.note("Deleted", text, child.name, warning=True)
        if not self.members[child.cluster].spec.cordoned:
            # It keeps its capacity. The agent creates it once the old pods are gone.
            self.draft.put(replace(waiting, stage=Stage.CREATING, hosts=child.hosts))

    def _end(
        self, child: Child, report: ChildReport, phase: str, reason: str = "", message: str = ""
    ) -> None:
        counts = report.total("succeeded"), report.total("failed")
        end = End(phase, self.draft.now, reason, message, *counts)
        self.draft.end(child, end)
        text = message or f"ended {phase} in {child.cluster}"
        self.draft.note(reason or phase, text, child.name, warning=phase != "Completed")

    def settle_checks(self) -> None:
        """The children that were placed together are created together, or placed anew."""
        draft, checking = self.draft, self.in_stage(Stage.CHECKING)
        before = sum(child.stage is Stage.CHECKING for child in draft.base.children.values())
        members = [self.members.get(child.cluster) for child in checking]
        if len(checking) < before or not all(
            m and m.ready and not m.spec.cordoned for m in members
        ):
            for child in checking:
                draft.requeue(child)
        elif all((r := self.report(c)) and r.presence is Presence.ACCEPTED for c in checking):
            for child in checking:
                draft.put(replace(child, stage=Stage.CREATING))


class _Edits(WorkloadStep):
    def follow(self) -> None:
        draft, workload = self.draft, self.workload
        for child in list(draft.children.values()):
            self._follow(child)
        if workload.options.suspend:
            draft.withdraw(draft.children.values(), "Suspended", "removed until the job is resumed")
        self._drain()
        draft.refusals = [refusal for refusal in draft.refusals if self._stands(refusal)]

    def _local(self, group: Group, child: Child, share: int | None) -> Template | None:
        try:
            local = self.catalog.localised(self.workload, group, child.index, child.cluster)
        except OverrideError:
            return None
        return local.variant(child.index, share)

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
            local = self._local(group, child, share) or source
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
        return self._local(group, child, *wanted) == child.template


def _conclude(draft: Draft, workload: Workload) -> None:
    _reopen(draft, workload)
    children = list(draft.children.values())
    if any(child.placed or (child.ran and not child.end) for child in children):
        return
    settled = settled_children(workload, children)
    unplaced = sum(group.replicas for group in workload.groups.values()) - settled
    waits = settled < minimum_children(workload) or (unplaced and workload.options.suspend)
    if waits and draft.gang.doomed_since is None:
        return
    ends = {child.key: child.end for child in children if child.end}
    failed = {key: end for key, end in ends.items() if end.phase != "Completed"}
    if unplaced:
        draft.note("Skipped", f"{counted(unplaced, 'child', 'children')} never found room")
    enough = workload.options.min_success
    if failed and enough and len(ends) - len(failed) >= enough:
        text = f"{len(ends) - len(failed)} of {len(ends)} VCJobs completed; {enough} had to"
        outcome, failed = ("Completed", "MinSuccessReached", text), {}
    elif failed:
        phases = Counter(end.phase for end in ends.values())
        tally = ", ".join(f"{phases[phase]} {phase}" for phase in vcjob.ENDS)
        names = listed(f"{key} ({end.reason or end.phase})" for key, end in failed.items())
        outcome = "Failed", "SomeChildVCJobsUnsuccessful", f"{names} did not complete; {tally}"
    else:
        outcome = "Completed", "AllChildVCJobsCompleted", f"{counted(len(ends), 'VCJob')} completed"
    draft.outcome, draft.refusals = Outcome(*outcome, draft.now), []
    draft.note(outcome[0], outcome[2], warning=bool(failed))


def _reopen(draft: Draft, workload: Workload) -> None:
    """An open group of which nothing runs or has ended is laid out afresh."""
    leaving = {stone.key for stone in draft.tombstones if stone.blocks}
    leaving |= {child.key for child in draft.children.values() if child.keeps_room}
    for group in workload.groups.values():
        if not (
            group.open and (own := [c for c in draft.children.values() if c.group == group.name])
        ):
            continue
        if all(child.stage is Stage.WAITING and child.key not in leaving for child in own):
            spent = draft.spent_attempts
            for child in own:
                draft.drop(child)
            # A waiting child's attempt number is still unused.
            draft.spent_attempts = max(spent, *(child.attempt - 1 for child in own))
