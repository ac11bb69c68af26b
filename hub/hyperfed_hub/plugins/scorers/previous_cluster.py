"""Prefers the cluster where the child last ran, which may still have its images and data."""

from collections.abc import Collection

from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer


class PreviousCluster(Scorer[str]):
    def key(self, child: ChildInfo) -> str | None:
        return child.previous_cluster or None

    def only(self, key: str) -> Collection[str]:
        return (key,)

    def score(self, key: str, candidate: Candidate) -> Score:
        return (candidate.cluster.spec.name != key,)
