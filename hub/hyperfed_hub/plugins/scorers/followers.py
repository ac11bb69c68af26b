"""Prefers for a target the cluster where its followers run, and then one with room for them now."""

from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer
from hyperfed_hub.policy.ties import MOST_TIED


class _Key(NamedTuple):
    clusters: tuple[str, ...]
    pod_sets: tuple[PodSet, ...]


class Followers(Scorer[_Key]):
    def key(self, child: ChildInfo) -> _Key | None:
        if not child.tie.followers:
            return None
        workloads = (child.workload, *child.tie.followers)
        pod_sets = [
            pod_set._replace(pods=pod_set.pods * group.replicas)
            for workload in workloads
            for group in workload.groups.values()
            for pod_set in group.template.pod_sets()
        ]
        return _Key(child.tie.follower_clusters, tuple(pod_sets[:MOST_TIED]))

    def score(self, key: _Key, candidate: Candidate) -> Score:
        free, homeless = candidate.free, 0
        for _, pods, shape in key.pod_sets:
            free, _nodes, left = free.fill(shape, pods)
            homeless += left
        return candidate.cluster.spec.name not in key.clusters, bool(homeless)
