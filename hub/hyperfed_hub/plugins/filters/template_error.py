"""Rules out clusters for which overrides or mutators fail, or whose admission refuses the pods.

All that shows when the child's template is built for the cluster, in `placement/candidates.py`.
"""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter
from hyperfed_hub.policy.catalog import Catalog


class TemplateError(Filter[str]):
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> str | None:
        return child.template_error or None

    def check(self, key: str, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return key
