"""Picks the few clusters among which the planner would choose, without looking at the others.

A ranking holds the whole fleet in order for one kind of child, and scores again only the clusters
that changed since it was last read.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed_hub.cache.cluster_index import Members
from hyperfed_hub.cache.cluster_info import Member
from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.placement.request import Demand, Want
from hyperfed_hub.placement.search import tightness
from hyperfed_hub.policy.division import BY_WEIGHT

FEW = 12
"""Up to this many clusters, looking at all is as quick as keeping them in order."""
_RANKINGS_KEPT = 512
_MOST_SORTS = 32
"""Of children in one workload. More would push the rankings of all others out."""

Score = tuple[float, ...]
Scorer = Callable[[Member], Score | None]
"""None leaves the cluster out."""


class _Ranking:
    def __init__(self, members: Members, scorer: Scorer) -> None:
        self._members, self._scorer = members, scorer
        self._order: list[tuple[Score, str]] = []
        self._scores: dict[str, Score] = {}
        self._seen = 0

    def current(self) -> list[tuple[Score, str]]:
        order, changes = self._order, self._members.journal.rooms
        for name in changes.since(self._seen):
            if (old := self._scores.pop(name, None)) is not None:
                del order[bisect_left(order, (old, name))]
            member = self._members.get(name)
            if member and (score := self._scorer(member)) is not None:
                self._scores[name] = score
                insort(order, (score, name))
        self._seen = changes.count
        return order


def _fit(pod_sets: Sequence[PodSet], room: Room) -> Score | None:
    if not room.copies(pod_sets) or (len(pod_sets) > 1 and not room.take(pod_sets)):
        return None
    return tightness(room, pod_sets, sum(pod_set.pods for pod_set in pod_sets))


def _tightest(pod_sets: Sequence[PodSet], member: Member) -> Score | None:
    return _fit(pod_sets, member.room())


def nearness(pod_sets: Sequence[PodSet], room: Room) -> float:
    """What part of the child has room."""
    return min((room.slots(s.shape) / s.pods for s in pod_sets if s.pods), default=0)


def _nearest(pod_sets: Sequence[PodSet], member: Member) -> Score | None:
    later = _fit(pod_sets, member.vacated_room())
    return later and (-nearness(pod_sets, member.room()), *later)


def _roomiest(shape: PodShape, member: Member) -> Score | None:
    return (-slots,) if (slots := member.room().slots(shape)) else None


def _roomiest_later(shape: PodShape, member: Member) -> Score | None:
    return (-slots,) if (slots := member.vacated_room().slots(shape)) else None


def _scaling(_: None, member: Member) -> Score | None:
    return () if member.spec.pools else None


class Shortlists:
    """Each method yields sets of clusters to plan on. If none will do, nor will the whole fleet."""

    def __init__(self, members: Members) -> None:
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

    def for_placing(self, demand: Demand, altered: Collection[str]) -> Iterator[Iterable[str]]:
        """The planner sees other rooms in the `altered` clusters than their members have."""
        return self._lists(demand, altered, later=False)

    def for_holding(self, demand: Demand, altered: Collection[str]) -> Iterator[Iterable[str]]:
        """For the rooms that there would be without the hub's work."""
        return self._lists(demand, altered, later=True)

    def _lists(
        self, demand: Demand, altered: Collection[str], *, later: bool
    ) -> Iterator[Iterable[str]]:
        wants = list({id(want.options): want for want in demand.wholes}.values())
        if demand.growth and not demand.open_groups:
            yield {name: None for want in wants for name in want.options}
            return
        grounds = {want.sites.ground.current(): None for want in wants}
        few = sum(len(ground.usable) for ground in grounds) <= FEW
        if few or len(wants) > _MOST_SORTS or not goes_by_room(demand):
            yield {name: None for ground in grounds for name in ground.usable} | {
                child.cluster: None for child, _ in demand.placed if child.cluster in self._members
            }
            return
        # No ranking knows how these compare.
        apart = {name for _, name in self._ranking(_scaling, None)}.union(altered)
        apart.update(want.home for want in demand.wholes if want.home in self._members)
        if _is_uniform(demand):
            want, twins = wants[0], len(demand.wholes)
            if twins == 1 or later:
                count = 1 if twins == 1 else FEW + twins
                best = self._best(_nearest if later else _tightest, want, count, apart)
                if best or not demand.open_groups:
                    yield [*best, *sorted(apart)]
                if twins == 1 and not (demand.open_groups or (best and len(want.forms()) > 1)):
                    return
            if (fewest := self._fewest(demand, apart, later=later)) is not None:
                yield [*fewest, *sorted(apart)]
                return
        whole, part = (_nearest, _roomiest_later) if later else (_tightest, _roomiest)
        forms = {form for want in wants for form in want.forms(least=True)}
        rankings = [self._ranking(whole, form) for form in forms]
        shapes = {s.shape for g in demand.open_groups for form in g.whole.forms() for s in form}
        rankings += [self._ranking(part, shape) for shape in shapes]
        yield sorted(apart.union(name for ranking in rankings for _, name in ranking))

    def _best(
        self, scorer: Callable[..., Score | None], want: Want, count: int, apart: set[str]
    ) -> list[str]:
        variants, best = want.sites.ground.open, list[str]()
        for variant, form in enumerate(want.forms()):
            ranked = (name for _, name in self._ranking(scorer, form))
            own = (name for name in ranked if variants.get(name) == variant and name not in apart)
            best += islice(own, count)
        return best

    def _fewest(self, demand: Demand, apart: set[str], *, later: bool) -> list[str] | None:
        """For pods that are all alike: the roomiest that hold them, and tight fits for a rest."""
        want, twins = demand.wholes[0], len(demand.wholes)
        forms = set(want.forms())
        # Twins that are held for go by their nearness, and others than the roomiest may be nearer.
        if len(forms) > 1 or len(form := forms.pop()) > 1 or apart or (later and twins > 1):
            return None
        [(_, pods, shape)] = form
        unit, rest = (1, want.group.divided_pods) if demand.open_groups else (pods, pods * twins)
        order = self._ranking(_roomiest_later if later else _roomiest, shape)
        usable, chosen = want.sites.ground.open, dict[str, None]()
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
        last = self._best(_tightest, want, 1, set(chosen)) if rest == pods == 1 else []
        return [*chosen, tightest[0][1], *last]


def goes_by_room(demand: Demand) -> bool:
    """Whether a cluster without room for any of its pods plays no part."""
    policies = [want.sites.policy for want in demand.wants]
    return not (
        demand.growth
        or any(policy and policy.strategy in BY_WEIGHT for policy in policies)
        or any(group.strategy for group in demand.open_groups)
        or any(not any(s.pods for s in f) for w in demand.wholes for f in w.forms(least=True))
    )


def _is_uniform(demand: Demand) -> bool:
    """Whether it is all of a workload of twins, for which clusters differ only in their room."""
    wants, workload = demand.wholes, demand.workload
    policy = wants[0].sites.policy
    return (
        demand.need == len(wants) == sum(group.replicas for group in workload.groups.values())
        and (workload.min_available or len(wants)) >= len(wants)
        and all(want.options is wants[0].options for want in wants)
        and not (demand.placed or workload.options.elastic or workload.options.spread_distinct)
        and not (workload.torch and (len(wants) > 1 or demand.open_groups))
        and not (policy and (sum(map(len, policy.terms)) > 1 or policy.spreads_over(workload.kind)))
    )
