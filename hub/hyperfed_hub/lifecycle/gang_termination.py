"""Gang termination: when part of a gang is down for long, its GPUs are put to use again.

A child that has started and is in breach for too long is *recycled*, at the cost of a restart:
alone if its group and the workload hold without it, and otherwise with every unfinished child.
A child that doesn't start is *withdrawn*, for free. When failures have put the minimum out of
reach, the survivors are *stopped*.

Every clock and gate is a fact in the placement record, so a restart of the hub changes nothing.
A silent cluster's facts stand still, count as no breach, and cause no action.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hyperfed.kinds.vcjob import child as vcjob
from hyperfed_hub.cache.refusals import AVOID_SECONDS, refit, refuses_pods
from hyperfed_hub.lifecycle.context import WorkloadStep
from hyperfed_hub.model.health import Standing, assess, is_working, standing
from hyperfed_hub.model.records import GANG, Breach, Child, End, Stage, changed
from hyperfed_hub.model.reports import Presence
from hyperfed_hub.model.text import counted, listed, period
from hyperfed_hub.placement.candidates import Scope, find_sites
from hyperfed_hub.placement.request import minimum_children

HEALTH_FORGIVES_SECONDS = 3600
_FAILED = "Failed"
_FIRST_BACKOFF_SECONDS = 10
_LONGEST_BACKOFF_SECONDS = 300


class GangTermination(WorkloadStep):
    def run(self) -> None:
        draft = self.draft
        for child in self.in_stage(Stage.CREATED):
            self._examine(child)
        self._take_stock()
        if not self._stop_lost_cause() and not (draft.held or draft.gang.suspended):
            before = dict(draft.children), draft.gang
            self._recycle()
            self._follow_admission()
            self._time_out_starts()
            if before != (draft.children, draft.gang):
                self._take_stock()

    def may_retry(self) -> bool:
        """Whether a restart is left, and no child has ended in a way that is final."""
        if self.draft.gang.restarts >= self.workload.options.max_restarts:
            return False
        reports = filter(None, map(self.report, self.placed()))
        final = any(vcjob.ENDINGS.get(report.phase, "Failed") != "Failed" for report in reports)
        return not (final or self.in_stage(Stage.ENDED))

    def _examine(self, child: Child) -> None:
        draft, options, report = self.draft, self.workload.options, self.report(child)
        if not (report and report.presence is Presence.PRESENT and self.heard_from(child)):
            return
        if child.suspended_since is not None:
            return
        if report.phase == "Failed":
            # Only a child of a process group is still here after it has failed.
            draft.put(replace(child, started=True, breach=Breach(draft.now, _FAILED)))
            return
        health = assess(child, report, elastic=options.elastic)
        settled = report.revision >= child.revision and health.started and not health.reason
        if child.updating and not (settled or draft.due(child.since + options.start_timeout)):
            draft.put(replace(child, breach=None))
            return
        breach = None
        if health.reason:
            since = child.breach.since if child.breach else draft.now
            breach = Breach(since, health.reason, health.tasks)
        if child.was_healthy and breach and not child.breach:
            where = f" in {listed(breach.tasks)}" if breach.tasks else ""
            text = f"too few pods are available{where} ({breach.reason})"
            draft.note("MinAvailableBreached", text, child.name, warning=True)
        elif child.was_healthy and child.breach and not breach and is_working(report):
            draft.note("Recovered", "enough pods are available again", child.name)
        draft.put(
            changed(
                child,
                started=child.started or health.started,
                was_healthy=child.was_healthy or not breach,
                breach=breach,
                updating=False,
                lapsed=child.lapsed and not report.total("bound"),
            )
        )

    def _available(self, child: Child) -> bool:
        if child.end:
            return child.end.phase == "Completed"
        silent = child.was_healthy and not self.heard_from(child)
        return child.stage is Stage.CREATED and (silent or not child.breach)

    def _standing(self, counts: Callable[[Child], bool], *, unborn: bool = False) -> Standing:
        return standing(self.workload, self.draft.children.values(), counts, unborn=unborn)

    def _holds_without(self, missing: Sequence[Child]) -> bool:
        """If every other placed child were well."""
        keys = {child.key for child in missing}
        rest = self._standing(lambda c: c.key not in keys and (c.placed or self._available(c)))
        return rest.holds(self._minimum)

    @property
    def _minimum(self) -> int:
        """A minimum that an edit raised counts only once the gang has reached it."""
        wanted = minimum_children(self.workload)
        return min(wanted, self.draft.gang.quorum or wanted)

    def _take_stock(self) -> None:
        draft, now = self.draft, self._standing(self._available)
        gang, wanted = draft.gang, minimum_children(self.workload)
        if now.holds(wanted):
            gang = changed(gang, quorum=wanted)
        elif not any(child.placed or child.end for child in draft.children.values()):
            gang = changed(gang, quorum=0)
        draft.gang = gang
        holds = now.holds(self._minimum)
        breached = [*now.short_groups, *([] if holds else [GANG])] if draft.children else []
        well = holds and gang.restarts and not any(child.breach for child in self.placed())
        healthy_since = (gang.healthy_since or draft.now) if well else None
        draft.gang = changed(
            gang,
            breaches={name: gang.breaches.get(name, draft.now) for name in breached},
            recycling=gang.recycling and not holds,
            healthy_since=healthy_since,
        )
        if healthy_since is not None and draft.due(healthy_since + HEALTH_FORGIVES_SECONDS):
            draft.gang = replace(draft.gang, restarts=0, healthy_since=None)
            draft.note("RestartsReset", "it has been healthy for an hour")

    def _stop_lost_cause(self) -> bool:
        draft, children = self.draft, self.draft.children.values()
        failed = [child for child in children if child.end and child.end.phase != "Completed"]
        keys = {child.key for child in failed}
        possible = failed and self._standing(lambda child: child.key not in keys, unborn=True)
        if not possible or possible.holds(self._minimum):
            if draft.gang.doomed_since is not None:
                draft.gang = replace(draft.gang, doomed_since=None)
            return False
        since = draft.now if draft.gang.doomed_since is None else draft.gang.doomed_since
        cause = f"without {listed(child.name for child in failed)} the minimum is out of reach"
        if survivors := self.placed():
            delay = max(self.options(child).termination_delay for child in survivors)
            if draft.gang.doomed_since is None and delay:
                draft.note("LostCause", f"{cause}; the rest stop in {period(delay)}", warning=True)
            if not draft.due(since + delay):
                draft.gang = replace(draft.gang, doomed_since=since)
                return True
        self._stop("MinAvailableUnreachable", f"stopped, since {cause}", since)
        return True

    def _stop(self, reason: str, text: str, since: float) -> None:
        draft = self.draft
        draft.gang = replace(draft.gang, doomed_since=since)
        for child in list(draft.children.values()):
            if child.issued or (child.ran and not child.end):
                draft.bury(child)
                end = End("Terminated", draft.now, reason, text)
                draft.end(replace(child, expired=True), end)
                draft.note(reason, text, child.name, warning=True)
            elif child.placed:
                draft.requeue(child)

    def _overdue(self, child: Child, holds: bool) -> bool:
        if not (child.breach and self.heard_from(child)):
            return False
        if child.breach.reason == _FAILED:
            return True
        options = self.options(child)
        # Behind a closed gate, crash loops still mustn't hold GPUs for ever.
        if child.was_healthy and (holds or not self.draft.gang.recycling):
            return self.draft.due(child.breach.since + options.termination_delay)
        return child.started and self.draft.due(child.breach.since + options.start_timeout)

    def _recycle(self) -> None:
        draft, holds = self.draft, GANG not in self.draft.gang.breaches
        overdue = [child for child in self.in_stage(Stage.CREATED) if self._overdue(child, holds)]
        if not overdue:
            return
        breach = min((child.breach for child in overdue if child.breach), key=lambda b: b.since)
        cause = (
            f"{listed(child.name for child in overdue)} had too few pods available "
            f"for {period(draft.now - breach.since)} ({breach.reason})"
        )
        if failed := [c.name for c in overdue if c.breach and c.breach.reason == _FAILED]:
            cause = f"{listed(failed)} failed"
        restarts, allowed = draft.gang.restarts + 1, self.workload.options.max_restarts
        if restarts > allowed:
            text = f"{cause}, after {counted(restarts - 1, 'restart')}"
            self._stop("RestartLimitReached", text, draft.now)
            return
        draft.gang = replace(
            draft.gang, restarts=restarts, recycling=draft.gang.recycling or not holds
        )
        backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** min(restarts - 2, 10), _LONGEST_BACKOFF_SECONDS)
        not_before = draft.now + backoff if restarts > 1 else 0.0
        for child in overdue if holds else self.placed():
            # It keeps its room until it can be placed again, or newer work would step in.
            waiting = draft.requeue(child)
            draft.put(replace(waiting, keeps_room=True, hosts=child.hosts, not_before=not_before))
            scope = "alone" if holds else "with the whole gang"
            text = f"recycled {scope}, restart {restarts} of {allowed}: {cause}"
            draft.note("Recycled", text, child.name, warning=True)
        for child in overdue:
            # Karmada's application failover is meant to move the job, where that is possible.
            policy = self.policy(child)
            if policy and policy.patience is not None and self._has_alternative(child):
                draft.avoid(child.cluster, max(policy.patience, 1), f"{child.name} failed there")

    def _has_alternative(self, child: Child) -> bool:
        workload = self.workload
        group = workload.groups[child.group]
        scope = Scope.of(self.catalog, workload, group, child.index, self.draft.base)
        sites = find_sites(scope, workload, self.catalog, self.members)
        return bool(sites.groups.keys() - {child.cluster})

    def _late(self, child: Child) -> bool:
        if child.started or child.suspended_since is not None or not self.heard_from(child):
            return False
        # An order that the hub couldn't deliver says nothing against the cluster.
        reachable = self.members[child.cluster].ready_since or 0
        since = child.since if child.stage is Stage.CREATED else max(child.since, reachable)
        if child.stage is Stage.CHECKING and self._accepted(child):
            return False
        return self.draft.due(since + self.workload.options.start_timeout)

    def _accepted(self, child: Child) -> bool:
        report = self.report(child)
        return report is not None and report.presence is Presence.ACCEPTED

    def _holds_nodes(self, child: Child) -> bool:
        report = self.report(child)
        return child.started or bool(report and report.total("bound"))

    def _follow_admission(self) -> None:
        """A start that its member's admission keeps from happening isn't waited for."""
        refused: dict[str, str] = {}
        for child in self.in_stage(Stage.CREATED):
            report, there = self.report(child), self.draft.children[child.key].placed
            if child.started or not (there and child.breach and report and self.heard_from(child)):
                continue
            if text := refit(child, report, self.members[child.cluster]):
                self._withdraw_start([child], "Refitted", text)
            elif refuses_pods(report):
                refused[child.key] = report.message
        if children := [child for child in self.placed() if child.key in refused]:
            self._leave_refusing(children, refused[children[0].key])

    def _leave_refusing(self, children: list[Child], words: str) -> None:
        draft, cause = self.draft, f"{children[0].cluster} refuses its pods: {words}"
        if any(map(self._holds_nodes, self.placed())) or self.elsewhere(children, AVOID_SECONDS):
            for cluster in dict.fromkeys(child.cluster for child in children):
                draft.avoid(cluster, AVOID_SECONDS, f"it refused pods: {words}")
            self._withdraw_start(children, "PodsRefused", f"withdrawn, since {cause}")
            return
        # Its controller keeps trying, so it starts as soon as the member lets it.
        why = self.unaffordable or "no other cluster has room"
        for child in (child for child in children if not child.lapsed):
            draft.put(replace(child, lapsed=True))
            draft.note("PodsRefused", f"{cause}; it stays, since {why}", child.name, warning=True)

    def _withdraw_start(self, children: list[Child], reason: str, text: str) -> None:
        leaving = children if self._holds_without(children) else self.placed()
        self.draft.withdraw(leaving, reason, text)

    def _time_out_starts(self) -> None:
        draft, placed, timeout = self.draft, self.placed(), self.workload.options.start_timeout
        late = [child for child in placed if self._late(child)]
        holders = [child for child in placed if self._holds_nodes(child)]
        if not late:
            self._time_out_absent(holders)
            return
        if not holders and not self.elsewhere(late, timeout):
            why = self.unaffordable or "no other cluster has room"
            for child in (child for child in late if not child.lapsed):
                draft.put(replace(child, lapsed=True))
                text = f"not started in {child.cluster}, and {why}; it stays"
                draft.note("StartTimeout", text, child.name, warning=True)
            return
        cause = f"{listed(child.name for child in late)} didn't start within {period(timeout)}"
        for cluster in dict.fromkeys(child.cluster for child in late):
            draft.avoid(cluster, timeout, f"{cause} there")
        draft.withdraw(
            late if self._holds_without(late) else placed, "StartTimeout", f"withdrawn: {cause}"
        )

    def _time_out_absent(self, holders: list[Child]) -> None:
        """Part of a gang runs, and a part that it needs has found no cluster."""
        draft, timeout = self.draft, self.workload.options.start_timeout
        absent = [child for child in self.in_stage(Stage.WAITING) if not child.keeps_room]
        heard = [self.members[c.cluster].ready_since or 0 for c in holders if self.heard_from(c)]
        if not (absent and heard):
            return
        since = max(min(child.since for child in absent), min(heard))
        if not self._holds_without(absent) and draft.due(since + timeout):
            cause = f"{listed(child.name for child in absent)} found no room in {period(timeout)}"
            draft.withdraw(self.placed(), "StartTimeout", f"withdrawn: {cause}")

    def release(self) -> None:
        """End the backoffs and avoidances whose time is over."""
        draft = self.draft
        for cluster, avoided in draft.gang.avoided.items():
            if avoided.until and draft.due(avoided.until):
                others = draft.gang.avoided | {cluster: replace(avoided, until=0, cause="")}
                draft.gang = replace(draft.gang, avoided=others)
        resting = [c for c in self.in_stage(Stage.WAITING) if c.keeps_room or c.not_before]
        keys = {child.key for child in resting}
        leaving = any(stone.key in keys and stone.blocks for stone in draft.tombstones)
        # They go together, so that a gang is placed anew in one decision.
        if resting and draft.due(max(child.not_before for child in resting)):
            since = max(max(child.since, child.not_before) for child in resting)
            if not leaving or draft.due(since + self.workload.options.start_timeout):
                for child in resting:
                    draft.put(
                        replace(child, keeps_room=False, hosts=(), not_before=0, since=draft.now)
                    )
