"""Tells users how the mutators have made a child differ from its manifest."""

from hyperfed.kinds.podgroup_job import PodGroupJob
from hyperfed.kinds.template import Template
from hyperfed.kueue import children as kueue
from hyperfed_hub.plugins.mutators.shared_gpus import sharing_notes


def departures(template: Template) -> list[str]:
    """Lists the settings of the manifest that the cluster overrules, and what shared GPUs cost."""
    job = template.job
    overruled = job.departures() if isinstance(job, PodGroupJob) else ()
    return [*overruled, *kueue.departures(template.manifest["metadata"]), *sharing_notes(template)]
