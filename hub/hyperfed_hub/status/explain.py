"""Why a workload waits: in all, for each cluster, and what would help."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from hyperfed.kinds.hyperjob.splitting import Split
from hyperfed.kinds.workload import Workload
from hyperfed.quantity import is_extended
from hyperfed.registry import HYPERJOB, VCJOB
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.text import counted, listed, timestamp
from hyperfed_hub.placement.candidates import Reason
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Proposal, added_usage
from hyperfed_hub.placement.ranking import FEW, Rankings, depends_on_capacity_alone
from hyperfed_hub.placement.request import (
    ChildRequest,
    GangRequest,
    find_requests,
    lacks_nothing,
    settled_children,
    usage_of,
)
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.division import Strategy
from hyperfed_hub.status.reason_cache import IdenticalChildren, ReasonCache

_KINDS_EXPLAINED = 4


class Explanation(NamedTuple):
    message: str
    never: bool = False
    reasons: tuple[Reason, ...] = ()
    hints: tuple[str, ...] = ()


@dataclass
class Explainer:
    catalog: Catalog
    members: Mapping[str, ClusterInfo]
    capacities: Callable[[], Mapping[str, FreeCapacity]]
    quota: Quota
    rankings: Rankings | None = None
    reason_cache: ReasonCache | None = None
    """Like `shortlists`, it spares a walk over the fleet, and only if `rooms` are the members'."""

    def explain(
        self, workload: Workload, placement: Placement, kept: str = ""
    ) -> Explanation | None:
        """None if nothing waits. `kept` says for whom capacity that would do is being kept."""
        if placement.outcome:
            return None
        if workload.options.suspend:
            return Explanation("is suspended")
        if not any(group.replicas for group in workload.groups.values()):
            return Explanation("is scaled to zero")
        if namesake := self.catalog.namesake(workload, placement):
            hint = "delete that job in its cluster, or give this one another name"
            return Explanation(f"would run twice: {namesake}", never=True, hints=(hint,))
        if recovering := _recovering(placement):
            return recovering
        requests = find_requests(workload, placement, self.catalog, self.members)
        if not requests:
            return _awaiting(workload, placement, self.catalog) or _leaving(workload, placement)
        request = requests[0]
        planned = self._plan_now(request)
        reasons = () if planned else self._reasons(request)
        wanted = added_usage(planned.moves) if planned else request.least
        if shortfall := self.quota.shortfall(wanted):
            hint = f"raise the capability of queue {shortfall.queue}"
            # A child that grows keeps what it has meanwhile.
            held = usage_of(c.template for c in _growing(request))
            own = self.quota.part_of(held, shortfall.queue)[shortfall.resource]
            never = shortfall.wanted + own > shortfall.allowed
            text = f"never fits its quota: {shortfall}" if never else str(shortfall)
            return Explanation(text, never, reasons, (hint,))
        if planned:
            return Explanation(kept or "is about to be placed")
        if not self.members:
            return Explanation("no cluster has joined", hints=("add one with `cluster join`",))
        never = self._never(workload, placement, request, reasons)
        verdict = "never fits this fleet as it is" if never else "no room now"
        if never:
            # Then no cluster's wait ends with other work, whatever part it has room for.
            reasons = tuple(reason._replace(never=True) for reason in reasons)
        hints = tuple(self._hints(workload, placement, request, never))
        lack = (never and self._unserved(request)) or _lack(request)
        if apart := self._apart(workload, placement, never):
            lack += f"; {apart} have the room, but aren't declared to be in one network"
            hints += ("if their pods can reach each other, say so with `cluster set --network`",)
        return Explanation(f"{verdict}: {lack}", never, reasons, hints)

    def _apart(self, workload: Workload, placement: Placement, never: bool) -> str:
        """The clusters that would do, if its children didn't have to reach each other."""
        if not workload.torch:
            return ""
        planned = self._fits(replace(workload, torch=None), placement, ever=never)
        names = sorted({move.cluster for move in planned.moves}) if planned else []
        clusters = (self.catalog.clusters[name] for name in names)
        return listed(f"{c.name} ({c.network or 'no network'})" for c in clusters) if names else ""

    def _unserved(self, request: GangRequest) -> str:
        kind, members = request.all_children[0].template.api_kind, self.members.values()
        # A planned cluster has no fixtures, and is taken to serve any kind.
        lacking = (m.ready and m.fixtures is not None and kind not in m.info.kinds for m in members)
        return f"no cluster serves {kind}" if all(lacking) else ""

    def _plan_now(self, request: GangRequest) -> Proposal | None:
        if not self.rankings:
            return plan(request, self.capacities(), self.catalog.clusters)
        members = self.members
        for names in self.rankings.for_placing(request, ()):
            capacities = {name: members[name].free_capacity() for name in names if name in members}
            if planned := plan(request, capacities, self.catalog.clusters):
                return planned
        return None

    def _ideal(self, request: GangRequest, names: Iterable[str]) -> dict[str, FreeCapacity]:
        capacities = {name: self.members[name].ideal_capacity() for name in names}
        for child in _growing(request):
            capacity = capacities.get(child.cluster)
            if capacity and (taken := capacity.take(child.template.pod_sets(child.name))):
                capacities[child.cluster] = taken[0]
        return capacities

    def _fits(
        self, workload: Workload, placement: Placement, *, ever: bool, likely: Sequence[str] = ()
    ) -> Proposal | None:
        """Whether it `ever` does is first tried on the `likely` clusters alone."""
        requests = find_requests(workload, placement, self.catalog, self.members, patient=ever)
        if not (requests and ever):
            return self._plan_now(requests[0]) if requests else None
        request = requests[0]
        for names in (
            (likely, self.members)
            if likely and depends_on_capacity_alone(request)
            else (self.members,)
        ):
            if planned := plan(request, self._ideal(request, names), self.catalog.clusters):
                return planned
        return None

    def _never(
        self,
        workload: Workload,
        placement: Placement,
        request: GangRequest,
        reasons: Iterable[Reason],
    ) -> bool:
        likely = list(islice((reason.cluster for reason in reasons if not reason.never), FEW))
        if self._fits(workload, placement, ever=True, likely=likely):
            return False
        unknown = [name for name, m in self.members.items() if not (m.connected or m.nodes)]
        return all(
            child_request.candidates.bars[name].never
            for child_request in request.all_children
            for name in unknown
        )

    def _reasons(self, request: GangRequest) -> tuple[Reason, ...]:
        kinds: dict[int, list[ChildRequest]] = {}
        for child_request in request.all_children:
            kinds.setdefault(id(child_request.options), []).append(child_request)
        splittable = {
            id(group.whole): group.strategy is not Strategy.DUPLICATED
            and request.workload.max_domains != 1
            for group in request.open_groups
        }
        explained = (
            IdenticalChildren(child_requests, splittable.get(id(child_requests[0]), False))
            for child_requests in islice(kinds.values(), _KINDS_EXPLAINED)
        )
        if len(kinds) == 1:
            return tuple(self._reasons_of(next(explained), request).values())
        by_cluster: defaultdict[str, dict[str, Reason]] = defaultdict(dict)
        for identical in explained:
            for cluster, reason in self._reasons_of(identical, request).items():
                by_cluster[cluster][identical.child_requests[0].name] = reason
        return tuple(_together(*pair) for pair in sorted(by_cluster.items()))

    def _reasons_of(
        self, identical: IdenticalChildren, request: GangRequest
    ) -> Mapping[str, Reason]:
        if self.reason_cache and not request.growth:
            return self.reason_cache.reasons(identical)
        child, capacities = identical.child_requests[0].child, self.capacities()
        names = self.members.keys() & {child.cluster} if request.growth and child else self.members
        ideals = self._ideal(request, sorted(names))
        return {
            name: identical.reason(name, capacities[name], ideal) for name, ideal in ideals.items()
        }

    def _hints(
        self, workload: Workload, placement: Placement, request: GangRequest, never: bool
    ) -> Iterator[str]:
        named = {name for group in workload.groups.values() for name in group.cluster_names}
        if missing := sorted(name for name in named if name not in self.members):
            yield f"clusterNames has {listed(missing)}, which no cluster is called"
        for policy in {
            child_request.candidates.policy: None for child_request in request.all_children
        }:
            if policy and policy.strategy is Strategy.DUPLICATED and request.open_groups:
                if not request.open_groups[0].whole.group.auto:
                    yield f"{policy} asks for a copy in every cluster that it selects"
            elif policy and policy.strategy is Strategy.STATIC:
                yield f"the weights of {policy} fix each cluster's part, whatever is free there"
            if policy and policy.spreads:
                yield f"{policy} limits the spread by {listed(map(str, policy.spreads))}"
        for change, relaxed in () if request.begun else _relaxations(workload):
            for ever in (False, True) if never else (False,):
                if planned := self._fits(relaxed, placement, ever=ever):
                    clusters = listed(move.cluster for move in planned.moves)
                    yield f"{change}, it would {'fit' if ever else 'start now'} on {clusters}"
                    break


def _together(cluster: str, by_child: Mapping[str, Reason]) -> Reason:
    if len({reason.message for reason in by_child.values()}) == 1:
        return next(iter(by_child.values()))
    text = "; ".join(
        r.message if child in r.message else f"for {child}: {r.message}"
        for child, r in by_child.items()
    )
    return Reason(cluster, text, all(reason.never for reason in by_child.values()))


def _awaiting(workload: Workload, placement: Placement, catalog: Catalog) -> Explanation | None:
    awaited = catalog.awaited(workload, placement)
    if not awaited or lacks_nothing(workload, placement):
        return None
    hint = f"correct {awaited.name} in the control cluster, or delete it there"
    return Explanation(str(awaited), hints=(hint,) if awaited.fault else ())


def _recovering(placement: Placement) -> Explanation | None:
    children = placement.children.values()
    if placement.held:
        hint = "if it hasn't run since the backup, start what is missing with `hyperfed resume`"
        return Explanation("was restored, and no member reports all of it", hints=(hint,))
    if placement.gang.suspended:
        names = listed(
            f"{c.name} in {c.cluster}" for c in children if c.suspended_since is not None
        )
        hint = "resume it in that cluster, or queue it again with `hyperfed suspend` and `resume`"
        return Explanation(f"is suspended in its cluster: {names}", hints=(hint,))
    if stranded := {child.cluster: child.stranded for child in children if child.stranded}:
        hint = "`hyperfed cluster evict` gives the cluster up"
        return Explanation("; ".join(stranded.values()), hints=(hint,))
    if until := max((child.not_before for child in children), default=0):
        return Explanation(f"was recycled, and starts again at {timestamp(until)}")
    return None


def _growing(request: GangRequest) -> list[Child]:
    child_requests = request.all_children if request.growth else []
    whole = {
        child_request.group.name for child_request in child_requests if not child_request.child
    }
    keys = {child_request.child.key for child_request in child_requests if child_request.child}
    return [child for child, _ in request.placed if child.key in keys or child.group in whole]


def _lack(request: GangRequest) -> str:
    child_requests = request.all_children
    names = listed(child_request.name for child_request in child_requests)
    if request.growth:
        return f"{names} can't grow; what runs goes on at its present size"
    limit = request.workload.max_domains or 0
    choices = {
        id(child_request.options): child_request.options for child_request in child_requests
    }.values()
    usable = {name for options in choices for name in islice(options, limit + 1)}
    usable.update(child.cluster for child, _ in request.placed)
    within = f" within {counted(limit, 'cluster')} (maxDomains)" if 0 < limit < len(usable) else ""
    within += " in one network" if request.workload.torch else ""
    whole = all(group.strategy is Strategy.DUPLICATED for group in request.open_groups)
    if len(child_requests) == 1 and not whole:
        return f"needs {counted(child_requests[0].template.pods, 'pod')} at once{within}"
    if len(child_requests) == 1:
        return f"{names} needs {counted(child_requests[0].template.pods, 'pod')} in one cluster"
    if request.workload.ranked and request.open_groups and request.need < len(child_requests):
        splits = listed(group.whole.group.name for group in request.open_groups)
        return f"all of {splits} must fit{within} before pods can be told the number of children"
    if not request.essential or (request.begun and request.need == 1):
        return f"{names} can follow as room appears"
    some = (
        f"{request.need} of its {len(child_requests)}"
        if request.need < len(child_requests)
        else len(child_requests)
    )
    apart = ", each in a cluster of its own" if request.workload.options.spread_distinct else ""
    return f"{some} children must start together{within}{apart} ({names})"


def _leaving(workload: Workload, placement: Placement) -> Explanation | None:
    children = placement.children.values()
    settled = {child.key for child in children if child.stage is not Stage.WAITING}
    stones = [stone for stone in placement.tombstones if stone.key not in settled]
    every = sum(group.replicas for group in workload.groups.values())
    if not stones or settled_children(workload, children) == every:
        return None
    reasons = {
        stone.cluster: Reason(stone.cluster, f"is removing attempt {stone.attempt} of {stone.name}")
        for stone in stones
    }
    return Explanation("waits until its earlier pods are gone", reasons=tuple(reasons.values()))


def _relaxations(workload: Workload) -> Iterator[tuple[str, Workload]]:
    """Edits that a user could make, each with the workload that would result."""
    groups, options = workload.groups, workload.options
    if workload.max_domains:
        yield f"without maxDomains: {workload.max_domains}", replace(workload, max_domains=None)
    if options.spread_distinct:
        relaxed = replace(options, spread_distinct=False)
        yield "without spread: Distinct", replace(workload, options=relaxed)
    if any(group.cluster_names for group in groups.values()):
        anywhere = {name: replace(group, cluster_names=()) for name, group in groups.items()}
        yield "without clusterNames", replace(workload, groups=anywhere)
    if not options.elastic:
        relaxed = replace(options, elastic=True)
        yield "with the annotation hyperfed.io/elastic", replace(workload, options=relaxed)
    split = {}
    for name, group in groups.items():
        tasks = [
            (pod_set.pods, position, resource)
            for position, pod_set in enumerate(group.template.pod_sets())
            for resource, _ in pod_set.shape.requests
            if is_extended(resource)
        ]
        if tasks and group.replicas and not group.auto and group.template.kind is VCJOB:
            pods, position, resource = max(tasks)
            total = group.split.pods if group.split else pods * group.replicas
            auto = Split("auto", resource, position, total)
            split[name] = replace(group, split=auto, replicas=1, plain=False, _variants={})
    if split:
        how = "split by" if workload.kind is HYPERJOB else "as a HyperJob with"
        relaxed_workload = replace(workload, groups={**groups, **split}, min_available=None)
        yield f"{how} splitPolicy.mode: auto", relaxed_workload
