"""Meets a demand from the free room of the fleet: all that it needs together, or nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product

from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.placement.domains import Reach, reaches
from hyperfed_hub.placement.layouts import Layout
from hyperfed_hub.placement.proposal import Move, Plan, added_charges
from hyperfed_hub.placement.request import (
    Demand,
    OpenGroup,
    Options,
    Want,
    charges,
    minimum_children,
)
from hyperfed_hub.placement.search import UNLIMITED, Found, Item, Limit, search
from hyperfed_hub.placement.spread import copies_of, selections
from hyperfed_hub.policy.division import BY_WEIGHT, Strategy, turn_order, webster_priority
from hyperfed_hub.policy.propagation import Policy

_MOST_SUBSETS = 24


def plan(
    demand: Demand,
    rooms: Mapping[str, Room],
    clusters: Mapping[str, ClusterSpec],
    quota: Quota | None = None,
    *,
    bias: Mapping[str, float] | None = None,
    only_needed: bool = False,
) -> Plan | None:
    """Only the clusters of `rooms` are used.

    `bias`, below 1, replaces the tightest fit: of clusters that will do, the lowest is taken.
    """
    if quota and quota.shortfall(demand.least):
        return None
    wants = _affordable(demand, quota) if quota else demand.wants
    views = [rooms]
    if any(room.table.promised for room in rooms.values()):
        views.insert(0, {name: room.without(room.table.promised) for name, room in rooms.items()})
    within = reaches(demand, clusters)
    for attempt in _attempts(demand, wants):
        if not _has_required(demand, attempt):
            continue
        for view, reach in product(views, within):
            result = _Try(demand, attempt, view, clusters, bias or {}, reach).run()
            if result and not (quota and quota.shortfall(added_charges(result.moves))):
                if only_needed and not (demand.open_groups or any(w.required for w in wants)):
                    result = result._replace(moves=result.moves[: demand.need])
                return result if view is rooms else _restored(result, rooms)
    return None


def _restored(result: Plan, rooms: Mapping[str, Room]) -> Plan:
    """Put back the autoscalers' nodes, which this plan did without."""
    left = {c: room.plus(rooms[c], rooms[c].table.promised) for c, room in result.rooms.items()}
    return Plan(result.moves, left)


def _affordable(demand: Demand, quota: Quota) -> list[Want]:
    """Where some children are optional, as many as the quota pays for."""
    if demand.need >= len(demand.wants) + len(demand.open_groups):
        return demand.wants
    kept: list[Want] = []
    spent = charges(())
    for want in sorted(demand.wants, key=Want.dispensability):
        spent[want.template.queue].update(want.template.requests)
        if quota.shortfall(spent):
            spent[want.template.queue].subtract(want.template.requests)
        else:
            kept.append(want)
    return kept


@dataclass(frozen=True)
class _Attempt:
    wants: Sequence[Want]
    open_groups: Sequence[OpenGroup]
    need: int
    """Of the wants. Every open group is needed."""
    tier: int = 0
    elastic: bool = False
    per_cluster: int = UNLIMITED
    considerate: bool = False
    """An open group turns last to the clusters that those after it could use."""


def _has_required(demand: Demand, attempt: _Attempt) -> bool:
    if not (minimums := demand.workload.options.group_min_available):
        return True
    kept = [*attempt.wants, *(group.whole for group in attempt.open_groups)]
    groups = {group.whole.group.name for group in demand.open_groups}
    return sum(w.required for w in kept) == sum(w.required for w in demand.wants) and not any(
        minimums.get(name) for name in groups - {want.group.name for want in kept}
    )


def _attempts(demand: Demand, wants: Sequence[Want]) -> Iterator[_Attempt]:
    """From the most to the least that a user would like."""
    workload, groups = demand.workload, demand.open_groups
    caps = [1 if workload.options.spread_distinct else UNLIMITED]
    if demand.growth:
        yield _Attempt(wants, groups, len(wants), tier=-1, per_cluster=caps[0])
        return
    sizes = [(groups, len(wants))] if len(wants) + len(groups) >= demand.need else []
    if demand.need < len(wants) + len(groups):
        subsets = max(_MOST_SUBSETS // (len(groups) or 1), 1)
        for kept in [len(groups)] if workload.seated else range(len(groups), -1, -1):
            if (need := max(demand.need - kept, 0)) <= len(wants):
                sizes += [([*some], need) for some in islice(combinations(groups, kept), subsets)]
    spare = sum(g.replicas for g in workload.groups.values()) - minimum_children(workload)
    if 0 < spare < caps[0]:
        # Then losing one cluster leaves the minimum.
        caps.insert(0, spare)
    every_sites = {want.sites for want in (*wants, *(group.whole for group in groups))}
    tiers = list(range(max((len(sites.tiers) for sites in every_sites), default=1)))
    if len(tiers) > 1 and len({sites.policy for sites in every_sites}) > 1:
        tiers.append(-1)
    modes = [False, True] if workload.options.elastic else [False]
    for (kept_groups, need), elastic, tier, cap in product(sizes, modes, tiers, caps):
        if need < len(wants) and cap != caps[-1]:
            continue
        attempt = _Attempt(wants, kept_groups, need, tier, elastic, cap)
        if kept_groups and all(group.strategy is None for group in kept_groups):
            wholes = [*wants, *(group.whole for group in kept_groups)]
            yield replace(attempt, wants=wholes, open_groups=(), need=len(wholes))
        yield attempt
        if len(kept_groups) > 1:
            for order in (kept_groups, kept_groups[::-1]):
                yield replace(attempt, open_groups=order, considerate=True)


class _Try:
    def __init__(
        self,
        demand: Demand,
        attempt: _Attempt,
        rooms: Mapping[str, Room],
        clusters: Mapping[str, ClusterSpec],
        bias: Mapping[str, float],
        reach: Reach,
    ) -> None:
        self.demand, self.attempt, self.rooms = demand, attempt, rooms
        self.clusters, self.bias, self.reach = clusters, bias, reach
        most = min(demand.workload.max_domains or UNLIMITED, reach.most)
        self.overall = Limit(0, most, attempt.per_cluster)
        self.spreads: dict[Policy | None, tuple[Limit, ...]] = {None: ()}
        self.apart: defaultdict[str, Limit] = defaultdict(lambda: Limit(per_domain=1))
        # An open group that is laid out anew counts its own children again.
        again = {group.whole.group.name for group in attempt.open_groups}
        self.placed = [(c, policy) for c, policy in demand.placed if c.group not in again]
        for child, _ in self.placed:
            self.overall.add(child.cluster)
            self.apart[child.group].add(child.cluster)

    def _spreads(self, policy: Policy | None) -> tuple[Limit, ...]:
        if policy and policy not in self.spreads:
            limits = []
            for spread in policy.spreads_over(self.demand.workload.kind):
                names = (*self.rooms, *(child.cluster for child, _ in self.placed))
                specs = (self.clusters[name] for name in names if name in self.clusters)
                found = {spec.name: spread.domain(spec) or "" for spec in specs}
                # A gang that has started is not held up because some of it has ended, and a
                # job that runs once isn't copied to make up a number.
                waived = self.demand.begun or any(want.single for want in self.attempt.wants)
                minimum = 0 if waived else spread.minimum
                limit = Limit(minimum, spread.maximum)
                limit.domains = None if spread.field == "cluster" else found
                for child, own in self.placed:
                    if own is policy and child.cluster in found:
                        limit.add(child.cluster)
                limits.append(limit)
            self.spreads[policy] = tuple(limits)
        return self.spreads[policy]

    def _limits(self, want: Want) -> tuple[Limit, ...]:
        apart = (self.apart[want.group.name],) if want.group.open and want.child else ()
        return (self.overall, *apart, *self._spreads(want.sites.policy))

    def _ranks(self, want: Want) -> Mapping[str, int]:
        ranks, within, policy = self._tier(want), self.reach.clusters, want.sites.policy
        if policy and policy.static_weights and policy.strategy is Strategy.STATIC and want.single:
            ranks = {c: ranks[c] for c in policy.weights(self.clusters[c] for c in ranks)}
        if len(self.rooms) < len(ranks):
            ranks = {c: ranks[c] for c in self.rooms if c in ranks}
        return {
            c: rank for c, rank in ranks.items() if c in self.rooms and (not within or c in within)
        }

    def _tier(self, want: Want) -> Mapping[str, int]:
        if self.attempt.tier >= 0:
            return want.sites.tier(self.attempt.tier)
        tiers = reversed(list(enumerate(want.sites.tiers)))
        return {name: position for position, tier in tiers for name in tier}

    def _items(self) -> list[Item]:
        if self.demand.growth:
            return [Item(want.options) for want in self.attempt.wants]
        narrowed: dict[int, tuple[Options, Mapping[str, float]]] = {}
        items = []
        for want in self.attempt.wants:
            options = want.elastic_options if self.attempt.elastic else want.options
            if id(options) not in narrowed:
                ranks = self._ranks(want)
                narrowed[id(options)] = (
                    {name: options[name] for name in ranks if name in options},
                    {name: rank + self.bias.get(name, 0) for name, rank in ranks.items()},
                )
            allowed, order = narrowed[id(options)]
            items.append(Item(allowed, self._limits(want), order, want.home, want.required))
        self._pin_by_weight(items)
        return items

    def _pin_by_weight(self, items: list[Item]) -> None:
        """A policy's weights hand out whole children, one at a time, as Karmada does replicas."""
        weighted: defaultdict[Policy, list[int]] = defaultdict(list)
        for position, want in enumerate(self.attempt.wants):
            policy = want.sites.policy
            by_weight = policy and policy.strategy in BY_WEIGHT
            if policy and by_weight and not want.group.open:
                weighted[policy].append(position)
        for policy, positions in weighted.items():
            given = Counter(child.cluster for child, own in self.placed if own is policy)
            weights = self._weights(policy, [items[position] for position in positions], given)
            turns = turn_order(weights, self.demand.workload.uid)
            pinned: dict[tuple[int, str], Options] = {}
            for position in positions:
                item = items[position]
                open_ = [
                    c for c in turns if c in item.options and given[c] < self.overall.per_domain
                ]
                best = min(open_, key=lambda c: webster_priority(weights[c], given[c]), default="")
                given[best] += 1
                only = {best: item.options[best]} if best else {}
                only_options = pinned.setdefault((id(item.options), best), only)
                items[position] = item._replace(options=only_options)

    def _weights(self, policy: Policy, items: list[Item], given: Counter[str]) -> dict[str, int]:
        options = {name: sets for item in items for name, sets in item.options.items()}
        if policy.strategy is Strategy.STATIC:
            weights = policy.weights(self.clusters[name] for name in options)
        else:
            free = {name: self.rooms[name].copies(sets) for name, sets in options.items()}
            weights = {name: copies + given[name] for name, copies in free.items() if copies}
        ordered = sorted(weights, key=lambda name: (-weights[name], name))
        limits = [replace(limit, per_domain=UNLIMITED) for limit in items[0].limits]
        selection = next(selections(ordered, weights, limits), None)
        return {name: weights[name] for name in (selection.clusters if selection else ())}

    def run(self) -> Plan | None:
        items = self._items()
        found = search(items, self.attempt.need, self.rooms, self.overall, self._finish)
        if found is None:
            return None
        # Twins are packed as tightly as can be from the start. Others may do with fewer clusters.
        mixed = len({id(item.options) for item in items}) > 1 and not self.demand.growth
        if mixed and not any(item.home or any(item.ranks.values()) for item in items):
            found = self._in_fewer_clusters(items, found)
        moves = []
        for position, (cluster, seats) in sorted(found.choices.items()):
            want = self.attempt.wants[position]
            template = want.sites.groups[cluster].variant(want.index, want.share)
            hosts = tuple(map(self.rooms[cluster].hosts, seats))
            move = Move(want.group, want.index, cluster, want.share, template, hosts, want.child)
            moves.append(move._replace(policy=want.sites.policy))
        return Plan(moves + found.rest.moves, found.rest.rooms)

    def _in_fewer_clusters(self, items: list[Item], found: Found[Plan]) -> Found[Plan]:
        while True:
            used = {cluster for cluster, _ in found.choices.values()} | set(self.overall.taken)
            used |= {move.cluster for move in found.rest.moves}
            self.overall.maximum = len(used) - 1
            if self.overall.maximum < max(len(self.overall.taken), 1):
                return found
            better = search(items, len(found.choices), self.rooms, self.overall, self._finish)
            if better is None:
                return found
            found = better

    def _finish(self, rooms: dict[str, Room]) -> Plan | None:
        """Lay out the open groups in what the other children left, and check the minimums."""
        rooms, moves = dict(rooms), []
        spreads = {limit for limits in self.spreads.values() for limit in limits}
        own: dict[Limit, Limit] = {}
        considered = self.attempt.open_groups if self.attempt.considerate else ()
        rivals = Counter(name for group in considered for name in group.whole.options)
        for group in self.attempt.open_groups:
            shared = self._limits(group.whole)
            spreads -= set(shared)
            own = dict(zip(shared, copies_of(shared), strict=True)) | own
            limits = [own[limit] for limit in shared]
            ranks, uid = self._ranks(group.whole), self.demand.workload.uid
            if considered and group.strategy is None:
                rivals.subtract(group.whole.options.keys())
                ranks = {c: rank * len(considered) + rivals[c] for c, rank in ranks.items()}
            laid_out = Layout(group, ranks, rooms, limits, self.clusters, uid).moves()
            if laid_out is None:
                return None
            moves += [move._replace(policy=group.whole.sites.policy) for move in laid_out]
            for move, limit in product(laid_out, limits):
                limit.add(move.cluster)
        return None if any(limit.missing for limit in spreads) else Plan(moves, rooms)
