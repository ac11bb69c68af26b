"""Suggests `same-cluster-as` for applied jobs that name the Service of a stored workload."""

from collections.abc import Iterator, Sequence
from itertools import islice

from hyperfed.errors import Problem
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.workload import Workload
from hyperfed.manifests.service_use import ServiceUse, hosts_named_by
from hyperfed.registry import RAYCLUSTER, SERVICE
from hyperfed_services.api.changes import Change
from hyperfed_services.store.listers import Listers

_MOST_JOBS, _MOST_OWNERS = 20, 1000
"""How many are looked at. A suggestion mustn't slow an apply down."""


def suggestions(changes: Sequence[Change], listers: Listers) -> Iterator[tuple[int, Problem]]:
    """The client has already looked at the objects that came together."""
    catalog, clusters = listers.catalog, listers.objects[RAYCLUSTER]
    if not (catalog.services or clusters):
        return
    given = {change.new.uid for change in changes}
    jobs = ((i, change.new.workload) for i, change in enumerate(changes) if change.new.workload)
    uses: dict[str, ServiceUse] = {}

    def use_in(namespace: str) -> ServiceUse:
        def others() -> Iterator[Workload]:
            stored = (s for s in listers.workloads.values() if s.name[0] == namespace)
            # Those that serve are the likeliest owners.
            found = [s.workload for s in stored if s.workload and s.uid not in given]
            found.sort(key=lambda workload: not workload.kind.adapter.autoscalable)
            return islice(found, _MOST_OWNERS)

        return uses.setdefault(namespace, ServiceUse(catalog.services, others))

    for index, workload in islice(jobs, _MOST_JOBS):
        namespace = workload.namespace
        hosts = [
            host
            for host in hosts_named_by(workload)
            if Ref(SERVICE.name, namespace, host) in catalog.dependencies
            or (host.endswith("-head-svc") and (namespace, host[: -len("-head-svc")]) in clusters)
        ]
        if problem := use_in(namespace).suggestion(workload, hosts):
            yield index, problem
