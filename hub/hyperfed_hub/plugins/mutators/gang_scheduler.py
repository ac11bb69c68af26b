"""Writes a cluster's gang scheduler into a job whose operator makes no PodGroup of its own."""

from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.podgroups import GangScheduler
from hyperfed.kinds.template import Template
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import Mutator
from hyperfed_hub.policy.catalog import Catalog

Schedulers = tuple[GangScheduler, ...]


class UseGangScheduler(Mutator[bool, Schedulers]):
    retry_on = frozenset({EventKind.AGENT})

    def key(self, template: Template) -> bool | None:
        return isinstance(template.job, PodGroupJob) or None

    def read(self, key: bool, cluster: ClusterInfo, catalog: Catalog) -> Schedulers:
        return cluster.info.gang_schedulers

    def mutate(self, template: Template, value: Schedulers) -> Template:
        job = template.job
        if isinstance(job, PodGroupJob) and (scheduler := job.choose(value)):
            # Kueue admits a job whole, so it gets a gang scheduler only if it asks for that one.
            unasked = template.submission and not job.asks_for(scheduler)
            return template if unasked else Template(job.under(scheduler))
        return template


def lacks_scheduler(template: Template) -> bool:
    """Whether it needs a gang scheduler and has none. Its pods could deadlock with others'."""
    job = template.job
    lacks = isinstance(job, PodGroupJob) and job.needs_scheduler and not job.scheduler
    return lacks and not template.submission and sum(job.gang_sizes()) > 1
