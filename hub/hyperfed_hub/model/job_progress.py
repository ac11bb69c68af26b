"""Works out what a batch Job has finished, so that its next attempt does only the rest."""

from dataclasses import replace

from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group
from hyperfed_hub.model.records import Placement


def finished_by(placement: Placement, group: Group, cluster: str = "") -> Progress:
    """The work that a new attempt can skip. Copies of a job count only their own cluster's."""
    if not placement.finished:
        return NO_PROGRESS
    return Progress.union(
        entry.progress
        for where, entry in placement.finished.items()
        if entry.fixed_source == group.template.fixed_digest
        and (where == cluster or not entry.copy)
    )


def for_the_rest(template: Template, progress: Progress) -> Template:
    """The template with `parallelism` cut to the work that is left, to reserve no more."""
    spec = template.spec
    resumes = any(progress) and template.kind.adapter.keeps_progress
    left = progress.left_of(spec) if resumes else None
    if left is None or max(left, 1) >= spec.get("parallelism", 1):
        return template
    return template.with_spec(spec | {"parallelism": max(left, 1)})


def group_for_the_rest(group: Group, progress: Progress) -> Group:
    template = for_the_rest(group.template, progress)
    return group if template is group.template else replace(group, template=template, _variants={})
