"""Lists the ways in which a gang could start, for the planner to try in order.

A gang would rather start whole, at full size and in its first tier of clusters. Where its manifest
or its policy allows less, each such concession is a further alternative.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, product

from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.placement.request import ChildRequest, GangRequest, OpenGroup

_MOST_SUBSETS = 24


@dataclass(frozen=True)
class Alternative:
    child_requests: Sequence[ChildRequest]
    open_groups: Sequence[OpenGroup]
    need: int
    """How many of `child_requests` must be placed. Every open group must."""
    tier: int = 0
    """Which of the policy's cluster affinities to use. -1 allows all, in their order."""
    elastic: bool = False
    per_cluster: int = UNLIMITED
    sparing: bool = False
    """Each open group prefers the clusters that later groups can't use."""


def has_required(request: GangRequest, alternative: Alternative) -> bool:
    """Whether the alternative keeps all that `group-min-available` asks for."""
    kept = [*alternative.child_requests, *(group.whole for group in alternative.open_groups)]
    if sum(each.required for each in kept) != sum(each.required for each in request.child_requests):
        return False
    required = {group.whole.group.name for group in request.open_groups if group.required}
    return not required or required <= {each.group.name for each in kept}


def alternatives(
    request: GangRequest, child_requests: Sequence[ChildRequest]
) -> Iterator[Alternative]:
    """Yield the ways to place a gang, from the most to the least preferred."""
    gang, groups = request.gang, request.open_groups
    caps = [1 if gang.distinct else UNLIMITED]
    if request.growth:
        yield Alternative(child_requests, groups, len(child_requests), tier=-1, per_cluster=caps[0])
        return
    sizes = (
        [(groups, len(child_requests))] if len(child_requests) + len(groups) >= request.need else []
    )
    if request.need < len(child_requests) + len(groups):
        subsets = max(_MOST_SUBSETS // (len(groups) or 1), 1)
        for kept in [len(groups)] if gang.ranked else range(len(groups), -1, -1):
            if (need := max(request.need - kept, 0)) <= len(child_requests):
                sizes += [([*some], need) for some in islice(combinations(groups, kept), subsets)]
    if 0 < gang.spare < caps[0]:
        # With so few children in each cluster, the gang survives the loss of any one.
        caps.insert(0, gang.spare)
    all_candidates = {
        child_request.candidates
        for child_request in (*child_requests, *(group.whole for group in groups))
    }
    tiers = list(range(max((len(candidates.tiers) for candidates in all_candidates), default=1)))
    if len(tiers) > 1 and len({candidates.policy for candidates in all_candidates}) > 1:
        tiers.append(-1)
    modes = [False, True] if gang.elastic else [False]
    for (kept_groups, need), elastic, tier, cap in product(sizes, modes, tiers, caps):
        if need < len(child_requests) and cap != caps[-1]:
            continue
        alternative = Alternative(child_requests, kept_groups, need, tier, elastic, cap)
        if kept_groups and all(group.strategy is None for group in kept_groups):
            all_children = [*child_requests, *(group.whole for group in kept_groups)]
            yield replace(
                alternative, child_requests=all_children, open_groups=(), need=len(all_children)
            )
        yield alternative
        if len(kept_groups) > 1:
            for order in (kept_groups, kept_groups[::-1]):
                yield replace(alternative, open_groups=order, sparing=True)
