"""Gives a Kubeflow job the gang scheduler of the cluster that it may go to."""

from dataclasses import replace
from functools import lru_cache

from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.podgroups import GangScheduler
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group
from hyperfed_hub.model.reports import MemberInfo


def ganged(group: Group, info: MemberInfo) -> Group:
    job = group.template.job
    if isinstance(job, PodGroupJob) and (scheduler := job.choose(info.gang_schedulers)):
        return _under(group, job, scheduler)
    return group


@lru_cache(maxsize=1024)
def _under(group: Group, job: PodGroupJob, scheduler: GangScheduler) -> Group:
    return replace(group, template=Template(job.under(scheduler)), _variants={})


def lacks_scheduler(template: Template) -> bool:
    """Pods that start one by one can deadlock with another job's."""
    job = template.job
    return isinstance(job, PodGroupJob) and not job.scheduler and sum(job.gang_sizes()) > 1


def departures(template: Template) -> list[str]:
    """Where the member's gang scheduler overrules the manifest."""
    job = template.job
    return list(job.departures()) if isinstance(job, PodGroupJob) else []
