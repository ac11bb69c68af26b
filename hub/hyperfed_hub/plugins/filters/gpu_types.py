"""Rules out the clusters that have none of the GPU types that a child accepts."""

from typing import NamedTuple

from hyperfed.gpu_types import ANY_TYPE, listed_types
from hyperfed.pods import NodeRules
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog


class Wanted(NamedTuple):
    rules: NodeRules
    """Only their GPU types are set."""
    unheld: str = ""
    """A pod set that can't be given a node affinity, since its spec isn't in the manifest."""


class HasGpuType(Filter[Wanted]):
    retry_on = frozenset({EventKind.CLUSTER, EventKind.AGENT, EventKind.NODES})

    def key(self, child: ChildInfo) -> Wanted | None:
        template = child.template
        if not (template.gpu_types and template.gpu_pod_sets):
            return None
        held = {name for name, _, _ in template.job.pod_templates()}
        unheld = next((s.name for s in template.gpu_pod_sets if s.name not in held), "")
        return Wanted(NodeRules(gpu_types=template.gpu_types), unheld)

    def check(self, key: Wanted, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if key.unheld:
            return (
                f"can't hold {key.unheld} to a GPU type, since the manifest has no pod spec for it"
            )
        table, rules = cluster.table, key.rules
        if table.of_gpu_type(rules) or not (cluster.connected or cluster.nodes):
            return None
        if ANY_TYPE in rules.gpu_types:
            return "has no GPUs of known type"
        has = (
            f"only {listed_types(table.gpu_types)}" if table.gpu_types else "nor any of known type"
        )
        return f"has no {rules.gpu_type or ' or '.join(rules.gpu_types)} GPUs, {has}"


HAS_GPU_TYPE = HasGpuType()
