"""Rules out clusters that have refused the child, until a dry run there succeeds."""

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog

_Key = tuple[tuple[str, str], ...]
"""Clusters, each with its message."""


class Refused(Filter[_Key]):
    severity = Severity.LACKING
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> _Key | None:
        return _refusals(child, temporary=False)

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return "; ".join(message for name, message in key if name == cluster.spec.name)


class RefusedForNow(Filter[_Key]):
    """For refusals that may end with other work in the cluster, as with a used-up ResourceQuota."""

    severity = Severity.TEMPORARY
    retry_on = frozenset()

    def key(self, child: ChildInfo) -> _Key | None:
        return _refusals(child, temporary=True)

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        return next((message for name, message in key if name == cluster.spec.name), None)


def _refusals(child: ChildInfo, *, temporary: bool) -> _Key | None:
    if not child.refusals:
        return None
    return tuple((name, text) for name, text, brief in child.refusals if brief == temporary) or None
