"""Rules out clusters where another part of the same plain job has ended.

All parts of a divided or copied job have one name, and the part that ended still has it there.
"""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class EndedPart(Filter[tuple[str, ...]]):
    severity = Severity.TEMPORARY
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> tuple[str, ...] | None:
        if not (child.group.plain and (parts := child.placement.children)):
            return None
        return tuple(part.cluster for part in parts.values() if part.end) or None

    def check(self, key: tuple[str, ...], cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if cluster.spec.name in key:
            return "has run its own part of this job, under the same name"
        return None
