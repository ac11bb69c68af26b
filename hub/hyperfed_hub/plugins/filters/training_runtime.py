"""Rules out clusters that lack a TrainJob's runtime, or what that runtime needs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hyperfed.kinds.podgroups import USUAL_NAMES, VOLCANO
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.trainjob.child import TrainJobChild
from hyperfed.kinds.trainjob.runtimes import RUNTIME_KINDS, TRAINJOB_CRD, Release
from hyperfed.manifests.validation.names import MAX_LABEL
from hyperfed.sharing.cards import SCHEMES
from hyperfed.sharing.terms import NO_TERMS, Terms
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.filters.served_kind import ServedKind
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.policy.catalog import Catalog

_MOST_NAMED = 10


class HasRuntime(Filter[tuple[Ref, str]]):
    """A filter sees a template that is still unresolved only where there is no runtime for it."""

    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.MEMBER_OBJECTS, EventKind.HUB_OBJECTS})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> tuple[Ref, str] | None:
        job = child.template.job
        if isinstance(job, TrainJobChild) and job.provisional:
            return job.runtime_ref, child.workload.namespace
        return None

    def check(self, key: tuple[Ref, str], cluster: ClusterInfo, catalog: Catalog) -> str | None:
        (ref, namespace), fixtures = key, cluster.fixtures or {}
        if not cluster.ready:
            return None
        if TRAINJOB_CRD not in cluster.contents:
            return fixtures.get(TRAINJOB_CRD) or "its agent is too old for TrainJobs; upgrade it"
        if obstacle := fixtures.get(ref):
            return f"its {ref.kind} {ref.name} {obstacle}"
        lack = f"has no {ref.kind} {ref.name}"
        own, held = (_names(refs, ref, namespace) for refs in (cluster.contents, catalog.runtimes))
        others = [f"it has {own or 'no runtime'}", *([f"the hub has {held}"] if held else [])]
        return f"{lack} ({'; '.join(others)}); create it there, or apply it to the hub"


def _names(refs: Iterable[Ref], wanted: Ref, namespace: str) -> str:
    """List the runtimes that a job in the namespace could name."""
    names = sorted(
        ref.name if ref.kind == wanted.kind else f"the {ref.kind} {ref.name}"
        for ref in refs
        if ref.kind in RUNTIME_KINDS and ref.namespace in ("", namespace)
    )
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _unheld(job: TrainJobChild, terms: Mapping[str, Terms]) -> str:
    """Why Trainer's patches can't give the pods the terms of the cluster's shared GPUs."""
    for task, _, spec in job.pod_templates():
        own = terms.get(task, NO_TERMS)
        scheme = SCHEMES.get(own.scheme)
        named = job.scheduler.scheduler_name if job.scheduler else None
        if scheme and scheme.scheduler != (spec.get("schedulerName") or named):
            wanted = f"schedulerName: {scheme.scheduler}"
            return f"shares its GPUs by {scheme.title}, which needs {wanted} in the runtime"
        selectable = all(r.operator == "In" and len(r.values) == 1 for r in own.nodes)
        if job.release < Release.V2_1 and not selectable:
            return f"has {job.release}, which can't keep pods off shared GPUs; that takes v2.1"
    return ""


class _Needs(NamedTuple):
    fault: str
    """What is wrong wherever the job has this template."""
    runtime: Ref
    schedulers: frozenset[str]
    """The gang schedulers that its pods name, which no patch can change."""


class RuntimeSuits(Filter[_Needs]):
    """Says what Trainer would accept and then fail to run, or would run wrongly."""

    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.MEMBER_OBJECTS})
    skip_after = ServedKind

    def key(self, child: ChildInfo) -> _Needs | None:
        job = child.template.job
        if not isinstance(job, TrainJobChild) or job.provisional:
            return None
        named = USUAL_NAMES.intersection(pod.get("schedulerName") for pod in job.pod_specs())
        return _Needs(_fault(job, child), job.runtime_ref, named)

    def check(self, key: _Needs, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        if not cluster.ready:
            return None
        # A member's owner knows best which schedulers the member's own runtime can name.
        if key.fault or key.runtime in cluster.contents:
            return key.fault
        lacking = key.schedulers - {each.scheduler_name for each in cluster.info.gang_schedulers}
        text = f"has no scheduler {' or '.join(sorted(lacking))}, which {key.runtime.name} names"
        return text if lacking else None


def _fault(job: TrainJobChild, child: ChildInfo) -> str:
    if job.group_api and not job.scheduler:
        scheduler = "Volcano" if job.group_api == VOLCANO else "scheduler-plugins"
        return f"has no {scheduler}, which the podGroupPolicy of {job.runtime_ref.name} needs"
    if job.release < Release.V2_1 and child.template.gpu_types:
        return f"has {job.release}, which can't hold pods to a GPU type; that takes v2.1"
    if job.release < Release.V2_1 and child.has_service:
        return f"has {job.release}, which can't label pods for a Service; that takes v2.1"
    if unheld := _unheld(job, child.template.gpu_terms):
        return unheld
    pods = (f"{child.workload.name}-{part.name}-0-{part.pods - 1}-xxxxx" for part in job.parts)
    if len(longest := max(pods, key=len)) > MAX_LABEL:
        return f"its runtime would make a pod {longest}, over {MAX_LABEL} characters long"
    return ""
