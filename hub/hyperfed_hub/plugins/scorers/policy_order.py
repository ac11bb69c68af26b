"""Prefers the clusters of a policy's affinity to those of its `overflowAffinities`, in order."""

from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer


class PolicyOrder(Scorer[bool]):
    def key(self, child: ChildInfo) -> bool | None:
        return True if child.policy and sum(map(len, child.policy.terms)) > 1 else None

    def score(self, key: bool, candidate: Candidate) -> Score:
        return (candidate.policy_rank,)
