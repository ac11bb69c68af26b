"""Writes a cluster's gang scheduler into a job whose operator makes no PodGroup of its own."""

from dataclasses import replace
from functools import lru_cache

from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.podgroups import GangScheduler
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group
from hyperfed_hub.model.reports import MemberInfo


def with_gang_scheduler(group: Group, info: MemberInfo) -> Group:
    job = group.template.job
    if isinstance(job, PodGroupJob) and (scheduler := job.choose(info.gang_schedulers)):
        return _under(group, job, scheduler)
    return group


@lru_cache(maxsize=1024)
def _under(group: Group, job: PodGroupJob, scheduler: GangScheduler) -> Group:
    return replace(group, template=Template(job.under(scheduler)), _variants={})


def lacks_scheduler(template: Template) -> bool:
    """Whether it needs a gang scheduler and has none. Its pods could deadlock with others'."""
    job = template.job
    return isinstance(job, PodGroupJob) and not job.scheduler and sum(job.gang_sizes()) > 1


def departures(template: Template) -> list[str]:
    """Lists the settings of the manifest that the cluster's gang scheduler overrules."""
    job = template.job
    return list(job.departures()) if isinstance(job, PodGroupJob) else []
