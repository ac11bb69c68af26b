"""Rules out clusters that don't serve the child's kind, or whose agent may not create it."""

from typing import NamedTuple

from hyperfed.registry import VCJOB, Kind
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog


class _Key(NamedTuple):
    kind: Kind
    api_kind: str
    namespace: str
    feature: str


class ServedKind(Filter[_Key]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.KUEUE})

    def key(self, child: ChildInfo) -> _Key:
        kind, namespace = child.template.kind, child.workload.namespace
        return _Key(kind, child.template.api_kind, namespace, kind.adapter.agent_feature)

    def check(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        api_version, _, name = key.api_kind.rpartition("/")
        if refusal := cluster.info.allowance.job_refusal(api_version, name, key.namespace):
            return refusal
        if key.feature and key.feature not in cluster.info.features:
            return f"its agent is too old to run a {name}; upgrade it"
        # A cluster from a fleet file lists nothing, and is taken to serve every kind.
        assumed = cluster.fixtures is None and not (
            key.kind is VCJOB and cluster.info.lacks_volcano
        )
        if assumed or key.api_kind in cluster.info.kinds:
            return None
        return _unserved(key, cluster)


def _unserved(key: _Key, cluster: ClusterInfo) -> str:
    kind = key.kind
    versions = sorted(
        served
        for served in cluster.info.kinds
        if served.startswith(f"{kind.group}/") and served.endswith(f"/{kind.name}")
    )
    if versions:
        return f"doesn't serve {key.api_kind}, only {' and '.join(versions)}"
    if kind is VCJOB and cluster.kueue:
        return (
            f"doesn't serve {key.api_kind}: it runs Kueue, which can't queue Volcano's Job; "
            "install Volcano there, or use a kind such as a batch Job, JobSet or PyTorchJob"
        )
    advice = f"is {kind.adapter.operator} installed there"
    rights = "" if kind is VCJOB else ", and may the agent use it"
    return f"doesn't serve {key.api_kind}; {advice}{rights}?"
