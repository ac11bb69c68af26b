"""What a workload still lacks: children without a cluster, and pods that an edit added."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress
from hyperfed.kinds.podsets import PodSet
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group, Workload
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.job_progress import finished_by, for_the_rest
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.skipping import has_enough, reached_min_success
from hyperfed_hub.model.usage import Usage, usage_of
from hyperfed_hub.placement.candidates import ByCluster, Candidates, Scope, find_candidates
from hyperfed_hub.placement.dead_nodes import keeping_off
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.division import BY_WEIGHT, Strategy
from hyperfed_hub.policy.propagation import Policy

Options = Mapping[str, tuple[PodSet, ...]]
_NO_OPTIONS: Options = {}


@dataclass(frozen=True, slots=True)
class ChildRequest:
    """A child of known size."""

    group: Group
    index: int
    share: int | None
    candidates: Candidates
    options: Options
    """The pods to find room for, in each cluster that it may use."""
    elastic_options: Options
    child: Child | None = None
    home: str = ""
    """Where it last was, which it prefers."""
    required: bool = False
    """Without it, its group is below `group-min-available`."""
    finished: Progress = NO_PROGRESS

    @property
    def name(self) -> str:
        return self.group.object_name(self.index)

    @property
    def template(self) -> Template:
        return for_the_rest(self.group.variant(self.index, self.share), self.finished)

    @property
    def single(self) -> bool:
        """It is all of a plain job, which its policy neither divides nor copies."""
        group, policy = self.group, self.candidates.policy
        if not (group.plain and policy):
            return group.plain
        divided = policy.strategy is not Strategy.DUPLICATED and divisible(group)
        return not (divided or policy.duplicates or group.template.is_service)

    def forms(self, *, least: bool = False) -> Sequence[tuple[PodSet, ...]]:
        """The pods that it has in one cluster or another. With `least`, as few as will do."""
        options = self.options
        if least and isinstance(self.elastic_options, ByCluster):
            options = self.elastic_options
        return options.by_variant if isinstance(options, ByCluster) else tuple(options.values())

    def dispensability(self) -> tuple[bool, int]:
        return not self.required, self.template.pods


@dataclass(frozen=True, slots=True)
class OpenGroup:
    """A group whose children follow from free capacity or from a policy."""

    whole: ChildRequest
    """All of it as one child."""
    children: tuple[Child, ...] = ()
    """Those that it has already, if an edit changed its total."""

    @property
    def strategy(self) -> Strategy | None:
        """None for an automatic split."""
        if self.whole.group.auto:
            return None
        policy = self.whole.candidates.policy
        strategy = policy.strategy if policy else Strategy.DUPLICATED
        if self.children and strategy is Strategy.DUPLICATED:
            return Strategy.AGGREGATED
        return strategy if divisible(self.whole.group) else Strategy.DUPLICATED


@dataclass(eq=False)
class GangRequest:
    workload: Workload
    child_requests: list[ChildRequest] = field(default_factory=list)
    open_groups: list[OpenGroup] = field(default_factory=list)
    need: int = 0
    """How many of those two must be placed together."""
    placed: list[tuple[Child, Policy | None]] = field(default_factory=list)
    """The children that hold a cluster already."""
    growth: bool = False
    """The wants are running children, and their options are the added pods."""
    essential: bool = False
    """Without it the gang is below its minimum, or nothing of it runs."""
    begun: bool = False
    """Some child is running or has ended."""

    @property
    def all_children(self) -> list[ChildRequest]:
        """Its wants, and each open group as one."""
        return [*self.child_requests, *(group.whole for group in self.open_groups)]

    @cached_property
    def least(self) -> Usage:
        """The lowest charge to its queues with which it could go on."""
        chosen = sorted(self.all_children, key=ChildRequest.dispensability)[: self.need]
        total = usage_of(child_request.template for child_request in chosen)
        running = [
            child_request.child
            for child_request in self.child_requests
            if child_request.child and child_request.child.placed
        ]
        running += [child for group in self.open_groups for child in group.children]
        for queue, amounts in usage_of(child.template for child in running).items():
            total[queue] -= amounts
        return total

    @property
    def equivalence_key(self) -> Hashable:
        """Equal for two demands if one fails wherever the other does."""
        child_requests, workload = self.all_children, self.workload
        # Ties between weights are broken by the workload's UID.
        weighted = any(
            w.candidates.policy and w.candidates.policy.strategy in BY_WEIGHT
            for w in child_requests
        )
        if self.placed or self.growth or weighted:
            return self
        identical: dict[int, int] = {}
        parts = tuple(
            (
                identical.setdefault(id(child_request.options), len(identical)),
                *_equivalence_key(child_request),
            )
            for child_request in child_requests
        )
        options = workload.options
        spare = sum(g.replicas for g in workload.groups.values()) - minimum_children(workload)
        minimums = tuple(
            options.group_min_available.get(child_request.group.name)
            for child_request in child_requests
        )
        gang = len(self.child_requests), self.need, spare, minimums, self.essential, self.begun
        reach = workload.max_domains, workload.ranked, bool(workload.torch), options.spread_distinct
        return parts, gang, reach, workload.kind.name


def _equivalence_key(child_request: ChildRequest) -> tuple[Hashable, ...]:
    group, template = child_request.group, child_request.template
    pods = template.pod_sets(), child_request.forms(), child_request.forms(least=True)
    queues = template.queue, *(local.template.queue for local in child_request.candidates.locals)
    # A policy may divide it, and the parts of an open group keep apart.
    layout = group.split, group.open and (divisible(group), child_request.child and group.name)
    return child_request.candidates.feasible, pods, queues, layout, child_request.required


def divisible(group: Group) -> bool:
    return group.template.job.divisible


def minimum_children(workload: Workload) -> int:
    """An open group counts as one child."""
    every = sum(group.replicas for group in workload.groups.values())
    return min(workload.min_available or every, every)


def settled_children(workload: Workload, children: Iterable[Child]) -> int:
    """How many count towards the minimum: the placed and the ended, and whole open groups."""
    stages = defaultdict(list)
    for child in children:
        stages[child.group].append(child.stage is not Stage.WAITING)
    return sum(
        all(stages[name]) if group.open else sum(stages[name])
        for name, group in workload.groups.items()
        if name in stages
    )


def added_pods(child: Child, wanted: Template) -> tuple[PodSet, ...]:
    """How many pods of each pod set a running child lacks to become `wanted`."""
    now = child.template.pod_sets(child.name)
    then = keeping_off(child.template.updated_to(wanted), child.avoided_nodes).pod_sets(child.name)
    return tuple(b._replace(pods=max(b.pods - a.pods, 0)) for a, b in zip(now, then, strict=True))


def find_requests(
    workload: Workload,
    placement: Placement,
    catalog: Catalog,
    members: Mapping[str, ClusterInfo],
    *,
    patient: bool = False,
) -> list[GangRequest]:
    """Each demand can be met without the other. `patient` is as for `find_sites`."""
    if placement.outcome or workload.options.suspend or placement.held:
        return []
    if placement.gang.doomed_since is not None or catalog.namesake(workload, placement):
        return []
    if placement.gang.suspended or lacks_nothing(workload, placement):
        return []
    if catalog.unaccepted and catalog.awaited(workload, placement):
        return []
    return _Builder(workload, placement, catalog, members, patient).build()


def lacks_nothing(workload: Workload, placement: Placement) -> bool:
    """The common case, told quickly: every child has its place, at the size it is to have."""
    by_group = defaultdict(list)
    for child in placement.children.values():
        if child.stage is Stage.WAITING:
            return False
        by_group[child.group].append(child)
    return all(_as_wanted(group, by_group[name]) for name, group in workload.groups.items())


def _as_wanted(group: Group, children: list[Child]) -> bool:
    shares = [child.share for child in children if child.share is not None]
    if group.open and shares and sum(shares) != group.divided_pods:
        return False
    return len(children) >= max(group.replicas, 1) and all(
        wanted_share(group, child) == (child.share,)
        and child.source == group.variant(child.index, child.share).digest
        for child in children
    )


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


def request_for(
    workload: Workload,
    placement: Placement,
    waiting: Iterable[Child],
    catalog: Catalog,
    members: Mapping[str, ClusterInfo],
) -> GangRequest:
    """Just these children, all together. An automatic split that waits whole may split anew."""
    builder = _Builder(workload, placement, catalog, members, patient=False)
    request, by_group = (
        GangRequest(workload, placed=builder.placed(), begun=True),
        defaultdict(list),
    )
    for child in waiting:
        by_group[workload.groups[child.group]].append(child)
    for group, children in by_group.items():
        free = group.auto and not any(placement.volume_home(child.key) for child in children)
        if free and len(children) == len(placement.of_group(group.name)):
            request.open_groups.append(
                OpenGroup(builder.child_request(group, 0, group.divided_pods))
            )
        else:
            request.child_requests += [
                builder.child_request(group, c.index, c.share, c) for c in children
            ]
    request.need = len(request.child_requests) + len(request.open_groups)
    return request


@dataclass
class _Builder:
    workload: Workload
    placement: Placement
    catalog: Catalog
    members: Mapping[str, ClusterInfo]
    patient: bool
    _candidates: dict[Scope, Candidates] = field(default_factory=dict)
    _options: dict[Hashable, tuple[Options, Options]] = field(default_factory=dict)

    def build(self) -> list[GangRequest]:
        workload, children = self.workload, self.placement.children
        start, growth = GangRequest(workload), GangRequest(workload, growth=True)
        by_group = defaultdict(list)
        for child in children.values():
            by_group[child.group].append(child)
        for group in workload.groups.values():
            if group.open:
                self._open(group, by_group[group.name], start, growth)
                continue
            for index, share in enumerate(group.shares):
                self._fixed(group, index, share, start, growth)

        # A child has one live attempt, so the next waits until the last is gone.
        leaving = {stone.key for stone in self.placement.tombstones if stone.blocks}
        leaving |= {child.key for child in children.values() if child.keeps_room}
        start.child_requests = self._with_required(start.child_requests, by_group)
        short = minimum_children(workload) - settled_children(workload, children.values())
        if reached_min_success(workload, children.values()):
            # Only those that were interrupted start, unless they are too few for a gang.
            again = [w for w in start.child_requests if w.required or (w.child and w.child.ran)]
            if len(again) >= short:
                # Pods that are told the number of children need every split.
                start.child_requests = again
                start.open_groups = start.open_groups if workload.ranked else []
        wanted, required = (
            len(start.child_requests),
            sum(child_request.required for child_request in start.child_requests),
        )
        start.child_requests = [
            w for w in start.child_requests if w.group.key(w.index) not in leaving
        ]
        # While others can make up for a failed or suspended child they must, or gang termination
        # would withdraw at once what has just been placed.
        failed = sum(
            bool(c.end and c.end.phase != "Completed") or c.suspended_since is not None
            for name, group in workload.groups.items()
            for c in (() if group.open else by_group[name])
        )
        short += failed if short + failed <= wanted + len(start.open_groups) else 0
        # All the waiting parts of an open group count as one child.
        parts = [
            child_request.group.name
            for child_request in start.child_requests
            if child_request.group.open and child_request.child
        ]
        start.need = max(len(parts) + max(short - len(set(parts)), 0), required, 1)
        # Pods are told the number of children, which is known once every split is.
        splits = [g for g in workload.groups.values() if g.auto and not by_group[g.name]]
        splits = splits if workload.ranked else []
        start.need = max(start.need, len(splits))
        start.essential = short > 0 or required > 0
        start.begun = growth.begun = any(c.stage is not Stage.WAITING for c in children.values())
        growth.need = len(growth.child_requests) + len(growth.open_groups)
        available = len(start.child_requests) + len(start.open_groups)
        blocked = available < start.need or (start.essential and len(start.child_requests) < wanted)
        blocked = blocked or len(start.open_groups) < len(splits)
        blocked = blocked or has_enough(workload, children.values())
        # Or the rest of a sweep could be passed for ever.
        start.essential |= not any(child.uses_capacity for child in children.values())
        requests = [*([] if blocked else [start]), *([growth] if growth.need else [])]
        if requests:
            start.placed = growth.placed = self.placed()
        return requests

    def _with_required(
        self, child_requests: list[ChildRequest], known: Mapping[str, list[Child]]
    ) -> list[ChildRequest]:
        lacking = Counter(self.workload.options.group_min_available)
        for name in lacking:
            lacking[name] -= sum(child.stage is not Stage.WAITING for child in known.get(name, ()))
        marked = []
        for child_request in child_requests:
            marked.append(
                replace(child_request, required=True)
                if lacking[child_request.group.name] > 0
                else child_request
            )
            lacking[child_request.group.name] -= 1
        return marked

    def placed(self) -> list[tuple[Child, Policy | None]]:
        workload = self.workload
        return [
            (c, self.catalog.policy_for(workload, workload.groups[c.group], c.index))
            for c in self.placement.children.values()
            if c.placed
        ]

    def _open(
        self, group: Group, children: list[Child], start: GangRequest, growth: GangRequest
    ) -> None:
        if not group.replicas:
            return
        # A new layout could reuse the key of a dropped child that is still running.
        clear = not any(
            stone.blocks
            and stone.key not in self.placement.children
            and (group.plain or stone.key.rpartition("-")[0] == group.prefix)
            for stone in self.placement.tombstones
        )
        if clear and not children:
            whole = self.child_request(group, 0, group.divided_pods if group.auto else None)
            if whole.single:
                start.child_requests.append(whole)
            else:
                start.open_groups.append(OpenGroup(whole))
            return
        for child in children:
            self._fixed(group, child.index, child.share, start, growth)
        shares = [child.share for child in children if child.share is not None]
        steady = all(child.stage in (Stage.CREATED, Stage.ENDED) for child in children)
        if shares and sum(shares) != group.divided_pods and steady and clear:
            whole = self.child_request(group, 0, group.divided_pods)
            running = {child.cluster for child in children if child.placed}
            if running and running <= self.members.keys() and (group.auto or divisible(group)):
                growth.open_groups.append(OpenGroup(whole, tuple(children)))

    def _fixed(
        self, group: Group, index: int, share: int | None, start: GangRequest, growth: GangRequest
    ) -> None:
        child = self.placement.children.get(group.key(index))
        if child is None or child.stage is Stage.WAITING:
            start.child_requests.append(self.child_request(group, index, share, child))
        elif child.issued and child.source != group.variant(index, share).digest:
            candidates = self._candidates_of(group, index)
            options = {}
            if (
                local := candidates.groups.get(child.cluster)
            ) and child.cluster not in candidates.paused:
                options[child.cluster] = added_pods(child, local.variant(index, share))
            finished = finished_by(self.placement, group)
            child_request = ChildRequest(
                group, index, share, candidates, options, {}, child, finished=finished
            )
            growth.child_requests.append(child_request)

    def _candidates_of(self, group: Group, index: int) -> Candidates:
        scope = Scope.of(self.catalog, self.workload, group, index, self.placement)
        if scope not in self._candidates:
            self._candidates[scope] = find_candidates(
                scope, self.workload, self.catalog, self.members, patient=self.patient
            )
        return self._candidates[scope]

    def child_request(
        self, group: Group, index: int, share: int | None, child: Child | None = None
    ) -> ChildRequest:
        candidates = self._candidates_of(group, index)
        name, template = group.object_name(index), group.variant(index, share)
        # Twins share their options object, which is how the search knows them.
        variants = (local.variant(index, share) for local in candidates.named)
        key = candidates, template, *(variant.pod_sets(name) for variant in variants)
        if key not in self._options:
            self._options[key] = (
                candidates.each(lambda local: local.variant(index, share).pod_sets(name)),
                candidates.each(lambda local: _gang_only(local.variant(index, share), name))
                if self.workload.options.elastic
                else _NO_OPTIONS,
            )
        home = child.cluster if child else self.placement.homes.get(group.name, "")
        finished = finished_by(self.placement, group)
        return ChildRequest(
            group, index, share, candidates, *self._options[key], child, home, finished=finished
        )


def _gang_only(template: Template, name: str) -> tuple[PodSet, ...]:
    sizes = zip(template.pod_sets(name), template.job.gang_sizes(), strict=True)
    return tuple(pod_set._replace(pods=size) for pod_set, size in sizes)
