"""Keeps a job that the hub sizes to the clusters whose nodes call for pods of that size."""

from hyperfed.kinds.gpu_size import Size, pod_sizes
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.gpu_counts import node_sizes
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog

_ONLY_DRA = (
    "has these GPUs only through DRA claims, since their DeviceClass has no "
    "extendedResourceName; set that, or give the job a claim instead of hyperfed.io/gpus"
)


class SuitsNodeSizes(Filter[Size]):
    """Small pods that are meant for another cluster's small nodes would fit on large ones too."""

    retry_on = frozenset({EventKind.CLUSTER, EventKind.AGENT, EventKind.NODES})

    def key(self, child: ChildInfo) -> Size | None:
        size = child.workload.size
        return size if size and size.gpus else None

    def check(self, key: Size, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        every = node_sizes(cluster.table)
        found = [n for n in every if n.resource == key.resource and n.is_of(key.gpu_type)]
        if not (usable := [node for node in found if not node.needs_claim]):
            return _ONLY_DRA if found else None
        if key.pods > 1 and not key.gpu_type and any(node.gpu_type for node in usable):
            return "has GPUs of known types, which mustn't be mixed with others"
        least = min(pod_sizes(key.gpus, node.gpus)[-1] for node in usable)
        return f"has nodes for pods of at least {least} GPUs" if key.per_pod < least else None
