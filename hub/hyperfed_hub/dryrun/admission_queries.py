"""Chooses the members to ask what their admission would do to a pod that they haven't been sent.

An agent tries every pod before it creates a job. That leaves two cases: a job that only a taint
keeps from a cluster, whose admission may add the toleration, and a plan, which sends nothing.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hyperfed.kinds.podsets import PodShape
from hyperfed.kinds.samples import Sample
from hyperfed.pods import Toleration
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.dryrun.plan import Preview
from hyperfed_hub.placement.missing import find_requests
from hyperfed_hub.placement.request import ChildRequest, GangRequest
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.scheduler.scheduler import Scheduler

ASK_AGAIN_SECONDS = 300
CLUSTERS_PER_SHAPE = 16
"""How many are asked within `ASK_AGAIN_SECONDS`. Those asked longest ago go first."""
_CLUSTERS_AT_ONCE = 4
_QUESTIONS_AT_ONCE = 8
_WORKLOADS_AT_ONCE = 100
_SEARCHES_AT_ONCE = 4
_ROUND_SECONDS = 5
_FORGET_SECONDS = 6 * 3600
_PLAN_QUESTIONS = 32
_PLAN_WORKLOADS = 8


class Question(NamedTuple):
    cluster: str
    sample: Sample


def _gains(capacity: FreeCapacity, shape: PodShape) -> bool:
    rules = replace(shape.rules, tolerations=(Toleration(operator="Exists"),))
    return capacity.slots(shape._replace(rules=rules)) > capacity.slots(shape)


def _behind_taints(
    child_request: ChildRequest, members: Mapping[str, ClusterInfo]
) -> list[tuple[bool, str, str]]:
    """List where a toleration would give a task more nodes, as (those are full, cluster, task)."""
    return [
        (not _gains(member.free_capacity(), pod_set.shape), name, pod_set.name)
        for name, pod_sets in child_request.options.items()
        if (member := members[name]).table.tainted
        for pod_set in pod_sets
        if pod_set.pods and _gains(member.ideal_capacity(), pod_set.shape)
    ]


def _unlike(requests: Iterable[GangRequest]) -> Iterable[ChildRequest]:
    return {
        id(child_request.options): child_request
        for request in requests
        for size in request.each_size
        for child_request in size.all_children
    }.values()


def _question(
    child_request: ChildRequest, cluster: str, task: str, member: ClusterInfo | None
) -> Question | None:
    local = child_request.candidates.groups.get(cluster)
    sample = local and next((s for s in local.template.samples if s.task == task), None)
    if not (member and sample) or sample.shape in member.admissions:
        return None
    return Question(cluster, sample)


class Questions:
    """Visits the waiting workloads in rounds, new ones first. Each `due` does bounded work."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._members = scheduler, scheduler.state.members
        self._round: list[str] = []
        self._round_began = float("-inf")
        self._searches: dict[Hashable, list[tuple[bool, str, str]]] = {}
        self._covered: set[Hashable] = set()
        """The pod shapes, each with its feasible set, that this round has dealt with."""
        self._asked: dict[str, dict[str, float]] = {}
        """When each cluster was last asked about each shape."""
        self._tainted: set[str] = set()
        self._nodes_seen = 0

    def due(self, now: float) -> list[Question]:
        arrivals, waiting = self._scheduler.arrivals, self._scheduler.waiting
        if not (waiting and self._any_tainted()):
            arrivals.clear()
            return []
        if not self._round and now >= self._round_began + _ROUND_SECONDS:
            self._begin_round(now)
        questions: list[Question] = []
        most_searches = len(self._searches) + _SEARCHES_AT_ONCE
        for _ in range(_WORKLOADS_AT_ONCE):
            enough = len(questions) >= _QUESTIONS_AT_ONCE or len(self._searches) >= most_searches
            if enough or not (arrivals or self._round):
                break
            uid = arrivals.popitem()[0] if arrivals else self._round.pop()
            for child_request in _unlike(entry.request for entry in waiting.get(uid, ())):
                questions += self._about(child_request, now)
        return questions

    def _any_tainted(self) -> bool:
        members, changes = self._members, self._members.changelog.nodes
        for name in changes.since(self._nodes_seen):
            self._tainted.discard(name)
            if name in members and members[name].table.tainted:
                self._tainted.add(name)
        self._nodes_seen = changes.count
        return bool(self._tainted)

    def _begin_round(self, now: float) -> None:
        self._round, self._round_began = list(self._scheduler.waiting), now
        self._searches, self._covered = {}, set()
        self._asked = {
            shape: times
            for shape, times in self._asked.items()
            if now - max(times.values()) < _FORGET_SECONDS
        }

    def _about(self, child_request: ChildRequest, now: float) -> Iterator[Question]:
        key = child_request.candidates.feasible, tuple(child_request.forms())
        if key not in self._searches:
            self._searches[key] = _behind_taints(child_request, self._members)
        if not (found := self._searches[key]):
            return
        shapes = {sample.task: sample.shape for sample in child_request.template.samples}
        if (key, *shapes.values()) in self._covered:
            return
        self._covered.add((key, *shapes.values()))
        for task, shape in shapes.items():
            times = self._asked.get(shape, {})
            recent = {name for name, at in times.items() if now - at < ASK_AGAIN_SECONDS}
            if (most := min(_CLUSTERS_AT_ONCE, CLUSTERS_PER_SHAPE - len(recent))) <= 0:
                continue
            order = sorted(
                (times.get(name, 0), full, name)
                for full, name, own in found
                if own == task and name not in recent
            )
            each = (
                _question(child_request, name, task, self._members.get(name)) for *_, name in order
            )
            for question in islice(filter(None, each), most):
                self._asked.setdefault(shape, {})[question.cluster] = now
                yield question


def about_plan(state: FleetState, catalog: Catalog, previews: Sequence[Preview]) -> list[Question]:
    """List the questions whose answers could change a plan. `catalog` has its objects too."""
    members = state.members
    found = [
        Question(child.cluster, sample)
        for preview in previews[:_PLAN_QUESTIONS]
        for child, _ in preview.children[:_PLAN_QUESTIONS]
        if child.cluster in members
        for sample in child.template.samples
        if sample.shape not in members[child.cluster].admissions
    ]
    waiting = (preview.workload for preview in previews if not preview.placed)
    for workload in islice(waiting, _PLAN_WORKLOADS):
        for child_request in _unlike(
            find_requests(workload, state.placement(workload), catalog, members)
        ):
            places = sorted(_behind_taints(child_request, members))[:CLUSTERS_PER_SHAPE]
            found += filter(
                None, (_question(child_request, c, task, members[c]) for _, c, task in places)
            )
    return list({(q.cluster, q.sample.shape): q for q in found}.values())[:_PLAN_QUESTIONS]
