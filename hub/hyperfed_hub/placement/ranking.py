"""Picks the few clusters among which the planner would choose, without looking at the others.

A ranking holds the whole fleet in order for one kind of child, and scores again only the clusters
that changed since it was last read.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed_hub.cache.cluster_index import ClusterIndex
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.placement.request import ChildRequest, GangRequest
from hyperfed_hub.placement.search import tightness
from hyperfed_hub.policy.division import BY_WEIGHT

FEW = 12
"""Up to this many clusters, looking at all is as quick as keeping them in order."""
_RANKINGS_KEPT = 512
_MOST_SORTS = 32
"""Of children in one workload. More would push the rankings of all others out."""

Score = tuple[float, ...]
Scorer = Callable[[ClusterInfo], Score | None]
"""None leaves the cluster out."""


class _Ranking:
    def __init__(self, members: ClusterIndex, scorer: Scorer) -> None:
        self._members, self._scorer = members, scorer
        self._order: list[tuple[Score, str]] = []
        self._scores: dict[str, Score] = {}
        self._seen = 0

    def current(self) -> list[tuple[Score, str]]:
        order, changes = self._order, self._members.changelog.capacities
        for name in changes.since(self._seen):
            if (old := self._scores.pop(name, None)) is not None:
                del order[bisect_left(order, (old, name))]
            member = self._members.get(name)
            if member and (score := self._scorer(member)) is not None:
                self._scores[name] = score
                insort(order, (score, name))
        self._seen = changes.count
        return order


def _fit(pod_sets: Sequence[PodSet], capacity: FreeCapacity) -> Score | None:
    if not capacity.copies(pod_sets) or (len(pod_sets) > 1 and not capacity.take(pod_sets)):
        return None
    return tightness(capacity, pod_sets, sum(pod_set.pods for pod_set in pod_sets))


def _tightest(pod_sets: Sequence[PodSet], member: ClusterInfo) -> Score | None:
    return _fit(pod_sets, member.free_capacity())


def nearness(pod_sets: Sequence[PodSet], capacity: FreeCapacity) -> float:
    """What part of the child has room."""
    return min((capacity.slots(s.shape) / s.pods for s in pod_sets if s.pods), default=0)


def _nearest(pod_sets: Sequence[PodSet], member: ClusterInfo) -> Score | None:
    later = _fit(pod_sets, member.vacated_capacity())
    return later and (-nearness(pod_sets, member.free_capacity()), *later)


def _roomiest(shape: PodShape, member: ClusterInfo) -> Score | None:
    return (-slots,) if (slots := member.free_capacity().slots(shape)) else None


def _roomiest_later(shape: PodShape, member: ClusterInfo) -> Score | None:
    return (-slots,) if (slots := member.vacated_capacity().slots(shape)) else None


def _scaling(_: None, member: ClusterInfo) -> Score | None:
    return () if member.spec.pools else None


class Rankings:
    """Each method yields sets of clusters to plan on. If none will do, nor will the whole fleet."""

    def __init__(self, members: ClusterIndex) -> None:
        self._members = members
        self._rankings: dict[Hashable, _Ranking] = {}

    def _ranking(
        self, scorer: Callable[..., Score | None], of: Hashable
    ) -> list[tuple[Score, str]]:
        key = scorer, of
        ranking = self._rankings.pop(key, None) or _Ranking(self._members, partial(scorer, of))
        self._rankings[key] = ranking
        if len(self._rankings) > _RANKINGS_KEPT:
            del self._rankings[next(iter(self._rankings))]
        return ranking.current()

    def for_placing(
        self, request: GangRequest, altered: Collection[str]
    ) -> Iterator[Iterable[str]]:
        """The planner sees other rooms in the `altered` clusters than their members have."""
        return self._lists(request, altered, later=False)

    def for_reserving(
        self, request: GangRequest, altered: Collection[str]
    ) -> Iterator[Iterable[str]]:
        """For the rooms that there would be without the hub's work."""
        return self._lists(request, altered, later=True)

    def _lists(
        self, request: GangRequest, altered: Collection[str], *, later: bool
    ) -> Iterator[Iterable[str]]:
        child_requests = list(
            {
                id(child_request.options): child_request for child_request in request.all_children
            }.values()
        )
        if request.growth and not request.open_groups:
            yield {name: None for child_request in child_requests for name in child_request.options}
            return
        feasible_sets = {
            child_request.candidates.feasible.current(): None for child_request in child_requests
        }
        few = sum(len(feasible.usable) for feasible in feasible_sets) <= FEW
        if few or len(child_requests) > _MOST_SORTS or not depends_on_capacity_alone(request):
            yield {name: None for feasible in feasible_sets for name in feasible.usable} | {
                child.cluster: None for child, _ in request.placed if child.cluster in self._members
            }
            return
        # No ranking knows how these compare.
        apart = {name for _, name in self._ranking(_scaling, None)}.union(altered)
        apart.update(
            child_request.home
            for child_request in request.all_children
            if child_request.home in self._members
        )
        if _is_uniform(request):
            child_request, identical = child_requests[0], len(request.all_children)
            if identical == 1 or later:
                count = 1 if identical == 1 else FEW + identical
                best = self._best(_nearest if later else _tightest, child_request, count, apart)
                if best or not request.open_groups:
                    yield [*best, *sorted(apart)]
                if identical == 1 and not (
                    request.open_groups or (best and len(child_request.forms()) > 1)
                ):
                    return
            if (fewest := self._fewest(request, apart, later=later)) is not None:
                yield [*fewest, *sorted(apart)]
                return
        whole, part = (_nearest, _roomiest_later) if later else (_tightest, _roomiest)
        forms = {
            form for child_request in child_requests for form in child_request.forms(least=True)
        }
        rankings = [self._ranking(whole, form) for form in forms]
        shapes = {s.shape for g in request.open_groups for form in g.whole.forms() for s in form}
        rankings += [self._ranking(part, shape) for shape in shapes]
        yield sorted(apart.union(name for ranking in rankings for _, name in ranking))

    def _best(
        self,
        scorer: Callable[..., Score | None],
        child_request: ChildRequest,
        count: int,
        apart: set[str],
    ) -> list[str]:
        variants, best = child_request.candidates.feasible.open, list[str]()
        for variant, form in enumerate(child_request.forms()):
            ranked = (name for _, name in self._ranking(scorer, form))
            own = (name for name in ranked if variants.get(name) == variant and name not in apart)
            best += islice(own, count)
        return best

    def _fewest(self, request: GangRequest, apart: set[str], *, later: bool) -> list[str] | None:
        """For pods that are all alike: the roomiest that hold them, and tight fits for a rest."""
        child_request, identical = request.all_children[0], len(request.all_children)
        forms = set(child_request.forms())
        # Twins that are held for go by their nearness, and others than the roomiest may be nearer.
        if len(forms) > 1 or len(form := forms.pop()) > 1 or apart or (later and identical > 1):
            return None
        [(_, pods, shape)] = form
        unit, rest = (
            (1, child_request.group.divided_pods)
            if request.open_groups
            else (pods, pods * identical)
        )
        order = self._ranking(_roomiest_later if later else _roomiest, shape)
        usable, chosen = child_request.candidates.feasible.open, dict[str, None]()
        for (minus,), name in (item for item in order if item[1] in usable):
            if not unit <= -minus < rest:
                break
            chosen[name] = None
            rest -= int(-minus) // unit * unit
        enough = order[: bisect_left(order, ((1 - rest,), ""))]
        tightest: list[tuple[Score, str]] = []
        for score, name in reversed(enough):
            if tightest and score != tightest[0][0]:
                break
            if name in usable and name not in chosen:
                tightest = [(score, name)]
        if not tightest:
            return []
        # One last pod goes by its node rather than by its cluster.
        last = self._best(_tightest, child_request, 1, set(chosen)) if rest == pods == 1 else []
        return [*chosen, tightest[0][1], *last]


def depends_on_capacity_alone(request: GangRequest) -> bool:
    """Whether a cluster without room for any of its pods plays no part."""
    policies = [child_request.candidates.policy for child_request in request.child_requests]
    return not (
        request.growth
        or any(policy and policy.strategy in BY_WEIGHT for policy in policies)
        or any(group.strategy for group in request.open_groups)
        or any(
            not any(s.pods for s in f) for w in request.all_children for f in w.forms(least=True)
        )
    )


def _is_uniform(request: GangRequest) -> bool:
    """Whether it is all of a workload of twins, for which clusters differ only in their room."""
    child_requests, workload = request.all_children, request.workload
    policy = child_requests[0].candidates.policy
    return (
        request.need
        == len(child_requests)
        == sum(group.replicas for group in workload.groups.values())
        and (workload.min_available or len(child_requests)) >= len(child_requests)
        and all(
            child_request.options is child_requests[0].options for child_request in child_requests
        )
        and not (request.placed or workload.options.elastic or workload.options.spread_distinct)
        and not (workload.torch and (len(child_requests) > 1 or request.open_groups))
        and not (policy and (sum(map(len, policy.terms)) > 1 or policy.spreads_over(workload.kind)))
    )
