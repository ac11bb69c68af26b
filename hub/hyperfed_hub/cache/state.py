"""All that the controller knows, kept up to date from the store and from agents' reports."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hyperfed.admission import PODS_CHANGED
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.samples import namespace_of
from hyperfed.kinds.workload import Workload
from hyperfed.registry import CLUSTER, PRIORITY_CLASS, QUEUE
from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.cluster_info import AssumedPods, ClusterInfo, merge
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.cache.refusals import refuses_pods
from hyperfed_hub.model.changelog import EVERY
from hyperfed_hub.model.records import Placement, Stage
from hyperfed_hub.model.reports import FIXTURES, AttemptId, ChildReport, Presence, Report
from hyperfed_hub.model.usage import Usage, usage_of_children
from hyperfed_hub.policy.catalog import OVERRIDE_KINDS, POLICY_KINDS, Catalog, ref_of
from hyperfed_hub.policy.propagation import Policy
from hyperfed_hub.policy.unaccepted import Unaccepted


@dataclass
class PendingEvents:
    """What has happened since the scheduler last looked."""

    workloads: dict[str, None] = field(default_factory=dict)
    """UIDs whose placement may be out of date, oldest first."""
    rules: bool = False
    """Something changed that decides where work may go."""
    reordered: set[str] = field(default_factory=set)
    """Namespaces in which policies or priorities changed. The empty name stands for all."""
    refenced: set[str] = field(default_factory=set)
    """Namespaces whose work has been touched, since a policy may have changed its fence."""
    queues: set[str] = field(default_factory=set)
    """Queues that came or went. Work that names one leaves or joins the default queue."""
    shapes: dict[str, None] = field(default_factory=dict)
    """Those of pods that some cluster's admission treats differently than was known."""
    relief: bool = False
    """Capacity or quota may have grown."""

    def __bool__(self) -> bool:
        return bool(self.workloads) or self.rules or self.relief


def assumed_pods(
    placement: Placement | None,
) -> Iterator[tuple[tuple[str, AttemptId], AssumedPods]]:
    if placement is None:
        return
    for child in placement.children.values():
        if child.uses_capacity:
            id_ = AttemptId(placement.uid, child.key, child.attempt)
            template = child.template
            net = frozenset(child.charged_pods)
            assumed = AssumedPods(
                child.pod_sets, child.hosts, template.successors, template.unmarked, net
            )
            yield (child.cluster, id_), AssumedPods(()) if child.lapsed else assumed


def _tombstones(placement: Placement | None) -> Iterator[tuple[str, AttemptId]]:
    if placement is None:
        return
    for stone in placement.tombstones:
        yield stone.cluster, AttemptId(placement.uid, stone.key, stone.attempt)


def charged(placement: Placement | None) -> Usage:
    return usage_of_children(placement.children.values() if placement else ())


def freed_without(placement: Placement) -> Usage:
    """What withdrawing it gives back, which the survivors of an ended child are not."""
    return usage_of_children(child for child in placement.children.values() if child.uses_capacity)


def _charged_pods(placement: Placement | None) -> dict[str, tuple[object, ...]]:
    children = placement.children.values() if placement else ()
    return {c.key: (c.charged_pods, c.expired) for c in children if c.charged_pods}


class FleetState:
    """Reservations and quota derive from placement records, so a restart rebuilds them."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self.members = ClusterIndex(self.catalog)
        self.changelog = self.members.changelog
        self.workloads: dict[str, Workload] = {}
        self.placements: dict[str, Placement] = {}
        self.quota = Quota(self.catalog.queues)
        self.events = PendingEvents()
        self.version = 0
        """Grows with every change, for caches of what is derived from all this."""
        self._unsettled: set[str] = set()
        self._fencing: set[Ref] = set()
        self._total_capacity: Counter[str] = Counter()
        self._totals: dict[str, Counter[str]] = {}
        self._counted = 0

    def placement(self, workload: Workload) -> Placement:
        return self.placements.get(workload.uid) or Placement(workload.uid, workload.namespace)

    def capacities(self) -> dict[str, FreeCapacity]:
        return {name: member.free_capacity() for name, member in self.members.items()}

    def total_capacity(self) -> Counter[str]:
        for name in self.changelog.nodes.since(self._counted):
            self._total_capacity.subtract(self._totals.pop(name, ()))
            if member := self.members.get(name):
                self._totals[name] = member.table.totals
                self._total_capacity.update(member.table.totals)
        self._counted = self.changelog.nodes.count
        return +self._total_capacity

    def touch(self, uid: str) -> None:
        self.events.workloads[uid] = None
        self.version += 1

    def put_workload(self, workload: Workload) -> None:
        self.workloads[workload.uid] = workload
        # An edit may lower the priority of running work, which others can then preempt.
        self.events.relief |= workload.uid in self.placements
        self.touch(workload.uid)

    def remove_workload(self, uid: str) -> None:
        self.workloads.pop(uid, None)
        self.touch(uid)

    def put_object(self, obj: Json) -> None:
        ref = ref_of(obj)
        if ref.kind == QUEUE.name and ref.name not in self.catalog.queues:
            self.events.queues.add(ref.name)
        self.catalog.put(obj)
        if ref.kind in POLICY_KINDS:
            self._follow_fences(ref, Policy.of(obj).fences)
        if ref.kind == CLUSTER.name:
            self._configure(ref.name)
        self._object_changed(ref)

    def _object_changed(self, ref: Ref) -> None:
        self._policies_changed(ref)
        if ref.kind in (*POLICY_KINDS, *OVERRIDE_KINDS, PRIORITY_CLASS.name):
            self.events.reordered.add(ref.namespace)
        if ref.kind == CLUSTER.name:
            self.changelog.rules.note(ref.name)
        elif ref.kind in (*FIXTURES, *OVERRIDE_KINDS):
            self.changelog.rules.note(EVERY)
        self._rules_changed()

    def _configure(self, name: str) -> None:
        spec = self.catalog.clusters[name]
        if member := self.members.get(name):
            member.configure(spec)
        else:
            member = self.members[name] = ClusterInfo(spec, self.changelog)
            member.configure(spec)
            for placement in self.placements.values():
                placed = any(child.cluster == name for child in placement.children.values())
                if not (placed or placement.tombstones):
                    continue
                for (cluster, id_), assumed in assumed_pods(placement):
                    if cluster == name:
                        member.assume(id_, assumed)
                member.leaving.update(id_ for c, id_ in _tombstones(placement) if c == name)
        self._touch_work_on(member)

    def _touch_work_on(self, member: ClusterInfo) -> None:
        for id_ in (*member.assumed, *sorted(member.leaving)):
            self.touch(id_.uid)

    def remove_object(self, ref: Ref) -> None:
        self.catalog.remove(ref)
        if ref.kind in POLICY_KINDS:
            self._follow_fences(ref, False)
        if ref.kind == QUEUE.name:
            self.events.queues.add(ref.name)
        if ref.kind == CLUSTER.name and (member := self.members.pop(ref.name, None)):
            self._note_strays(ref.name, Report(full=True))
            self._note_admissions(member, Report(full=True))
            self._touch_work_on(member)
            member.leave()
        self._object_changed(ref)

    def set_unaccepted(self, key: str, new: Unaccepted | None) -> None:
        old = self.catalog.unaccepted.pop(key, None)
        if new:
            self.catalog.unaccepted[key] = new
        for each in filter(None, (old, new)):
            uids = [each.uid] if each.uid else self.workloads
            for workload in filter(None, map(self.workloads.get, uids)):
                placement = self.placements.get(workload.uid)
                if not (placement and placement.outcome) and each.concerns(workload):
                    self.touch(workload.uid)

    def _follow_fences(self, ref: Ref, fences: bool) -> None:
        """Any policy may take a running job from one that fences, or leave it to one."""
        space, rivals = ref.namespace, self._fencing | {ref} if fences else self._fencing
        self._fencing = rivals if fences else rivals - {ref}
        concerned = any(not space or rival.namespace in ("", space) for rival in rivals)
        if concerned and space not in self.events.refenced:
            self.events.refenced.add(space)
            for uid, placement in self.placements.items():
                if space in ("", placement.namespace) and not placement.outcome:
                    self.touch(uid)

    def _policies_changed(self, ref: Ref) -> None:
        """Their tolerations and failover rules concern running work."""
        for member in self.members.values() if ref.kind in POLICY_KINDS else ():
            if not member.ready or member.spec.taints:
                self._touch_work_on(member)

    def _rules_changed(self) -> None:
        self.events.rules = True
        self.version += 1
        for uid in sorted(self._unsettled):
            self.touch(uid)

    def set_placement(self, uid: str, placement: Placement | None) -> None:
        self._account(self.placements.get(uid), placement)
        self._unsettled.discard(uid)
        self.version += 1
        if placement is None:
            self.placements.pop(uid, None)
            return
        self.placements[uid] = placement
        stages = {child.stage for child in placement.children.values()}
        held_to_claim = placement.volume_claims and Stage.WAITING in stages
        # They have no claim by which a change of their cluster would find them.
        survivors = any(child.end and child.charge for child in placement.children.values())
        if placement.refusals or Stage.CHECKING in stages or held_to_claim or survivors:
            self._unsettled.add(uid)

    def _account(self, before: Placement | None, after: Placement | None) -> None:
        members = self.members
        old, new = dict(assumed_pods(before)), dict(assumed_pods(after))
        for cluster, id_ in old.keys() - new.keys():
            if cluster in members:
                members[cluster].forget(id_)
        for (cluster, id_), assumed in new.items():
            if old.get((cluster, id_)) != assumed and cluster in members:
                members[cluster].assume(id_, assumed)
        if old != new or _charged_pods(before) != _charged_pods(after):
            self.quota.refund(refunded := charged(before))
            for queue in refunded:
                self.changelog.refunds.note(queue)
            self.quota.charge(charged(after))
            self.events.relief |= bool(old or refunded)
        for placement, edit in ((before, set.discard), (after, set.add)):
            for cluster, id_ in _tombstones(placement):
                if cluster in members:
                    edit(members[cluster].leaving, id_)

    def report(self, cluster: str, report: Report) -> None:
        if not (member := self.members.get(cluster)):
            return
        for id_, child in report.children.items():
            known = id_.uid in self.placements or id_.uid in self.workloads
            if known and _gist(child) != _gist(member.children.get(id_)):
                self.touch(id_.uid)
        self._note_strays(cluster, report)
        self._note_admissions(member, report)
        info = member.info
        member.apply(report)
        self.version += 1
        self.events.relief |= bool(report.nodes or report.usage or report.children)
        for id_ in sorted(member.leaving) if report.nodes else ():
            self.touch(id_.uid)
        if report.full or report.fixtures or info != member.info:
            self.changelog.rules.note(cluster)
            self._rules_changed()

    def _note_admissions(self, member: ClusterInfo, report: Report) -> None:
        index, known = self.members.admissions, member.admissions
        changes = (dict.fromkeys(known) if report.full else {}) | report.admissions
        changes = {shape: new for shape, new in changes.items() if new != known.get(shape)}
        for shape, new in changes.items():
            if not index.covers(namespace := namespace_of(shape)):
                # Nobody has worked out the shapes of its waiting work yet.
                self.events.reordered.add(namespace)
            index.note(member.spec.name, shape, reported=new is not None)
            self.events.shapes[shape] = None
        if changes:
            merge(known, changes)
            self._rules_changed()

    def _note_strays(self, cluster: str, report: Report) -> None:
        strays = self.catalog.strays
        stale = [key for key in strays if key[0] == cluster] if report.full else []
        changes: dict[tuple[str, AttemptId], Ref | None] = dict.fromkeys(stale)
        for id_, child in report.children.items():
            known = id_.uid in self.placements or id_.uid in self.workloads
            present = child and child.presence is Presence.PRESENT and not known
            changes[cluster, id_] = child.object if child and present else None
        if any(strays.get(key) != ref for key, ref in changes.items()):
            refs = filter(None, (*map(strays.get, changes), *changes.values()))
            stems = {stem for ref in refs for stem in (ref.name, ref.name.rpartition("-")[0])}
            merge(strays, changes)
            for workload in self.workloads.values():
                for group in workload.groups.values():
                    if group.prefix in stems:
                        self.touch(workload.uid)
            self._rules_changed()

    def heartbeat(self, cluster: str, now: float) -> None:
        """Call this before the agent is told that its lease is renewed."""
        if member := self.members.get(cluster):
            member.heard = now

    def restart_clocks(self) -> None:
        """The hub was away, and that time doesn't count against any cluster."""
        for member in self.members.values():
            member.silent_since = member.ready_since = member.heard = None
        self._rules_changed()

    def read_clocks(self, now: float) -> None:
        for member in self.members.values():
            if member.read_clock(now):
                self._touch_work_on(member)

    def disconnect(self, cluster: str) -> None:
        if member := self.members.get(cluster):
            member.connected = False
            self.changelog.rules.note(cluster)
            self._rules_changed()


def _gist(report: ChildReport | None) -> object:
    """What the scheduler decides by."""
    if report is None:
        return None
    admission = report.reason == PODS_CHANGED, refuses_pods(report)
    state = report.presence, report.phase, report.revision, report.tasks, report.progress
    return state, report.fence_seconds, report.addresses, admission
