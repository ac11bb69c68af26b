"""Allows only the clusters that some affinity of the child's propagation policy selects."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.propagation import Policy, affinity_miss


class ClusterAffinity(Filter[Policy]):
    retry_on = frozenset({EventKind.CLUSTER})

    def key(self, child: ChildInfo) -> Policy | None:
        return child.policy

    def check(self, key: Policy, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        misses = [affinity_miss(affinity, cluster.spec) for term in key.terms for affinity in term]
        if not all(misses):
            return None
        return f"fails the affinity of {key}: {', and '.join(dict.fromkeys(misses))}"
