"""Gives a TrainJob the pods that it has in a cluster, from the runtime that it would use there."""

from typing import NamedTuple

import orjson

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed.kinds.trainjob.child import TrainJobChild
from hyperfed.kinds.trainjob.resolving import obstacles, resolved
from hyperfed.kinds.trainjob.runtimes import LATEST, MAX_JOBS, TRAINJOB_CRD, Release, jobs_of
from hyperfed.manifests.parsing.limits import MAX_PODS
from hyperfed.shortening import shortened
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.departures import departures
from hyperfed_hub.plugins.interface import MutationError, Mutator
from hyperfed_hub.policy.catalog import Catalog


class Runtime(NamedTuple):
    release: str
    summary: str | None
    """None if it is unknown, because the cluster is from a fleet file."""


class ResolveRuntime(Mutator[Ref, Runtime | None]):
    """Where there is no runtime, the template stays unresolved, and a filter says what lacks."""

    retry_on = frozenset({EventKind.AGENT, EventKind.MEMBER_OBJECTS, EventKind.HUB_OBJECTS})

    def key(self, template: Template) -> Ref | None:
        return template.job.runtime_ref if isinstance(template.job, TrainJobChild) else None

    def read(self, key: Ref, cluster: ClusterInfo, catalog: Catalog) -> Runtime | None:
        if cluster.fixtures is None:
            return Runtime(str(LATEST.value), catalog.runtimes.get(key))
        if not (release := cluster.contents.get(TRAINJOB_CRD)):
            return None
        # The agent never replaces the member's own, and refuses the job if that isn't as the hub's.
        summary = (cluster.contents if key in cluster.fixtures else catalog.runtimes).get(key)
        return Runtime(release, summary) if summary else None

    def mutate(self, template: Template, value: Runtime | None) -> Template:
        if value is None:
            return template
        manifest, release = template.manifest, Release(min(int(value.release), LATEST))
        runtime = orjson.loads(value.summary) if value.summary else None
        if runtime is not None:
            if len(jobs_of(runtime)) > MAX_JOBS:
                raise MutationError(f"its runtime has more than {MAX_JOBS} replicatedJobs")
            if obstacle := next(obstacles(manifest, runtime, release), None):
                raise MutationError(shortened(obstacle))
        result = Template(resolved(manifest, runtime, release))
        # Nobody has validated a member's runtime, so a fault in it must show here and not later.
        result.prepare()
        _ = departures(result), result.samples, list(result.job.unmodelled())
        if any(type(s.pods) is not int or s.pods < 0 for s in result.quorum.pod_sets):
            raise MutationError("its runtime has a count of pods that is no whole number")
        if result.pods > MAX_PODS:
            raise MutationError(f"its runtime gives the job over {MAX_PODS:,} pods")
        return result
