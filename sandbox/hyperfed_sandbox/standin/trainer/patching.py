"""Applies a TrainJob's patches to a JobSet template, in place, as strategic merge patches."""

import copy
from collections.abc import Iterator

from hyperfed.jsontypes import Json

_BY_NAME = ("containers", "initContainers", "env", "volumes", "imagePullSecrets", "schedulingGates")


def upsert(owner: Json, field: str, *entries: Json, key: str = "name") -> None:
    """Put each entry in the place of the one with its key, or else at the end of the list."""
    for entry in entries:
        items = owner.setdefault(field, [])
        at = next((i for i, item in enumerate(items) if item[key] == entry[key]), len(items))
        items[at : at + 1] = [copy.deepcopy(entry)]


def merge(target: Json, patch: Json) -> None:
    for field, value in patch.items():
        if field not in target:
            target[field] = copy.deepcopy(value)
        elif isinstance(value, dict):
            merge(target[field], value)
        elif key := "name" if field in _BY_NAME else "mountPath" * (field == "volumeMounts"):
            for entry in value:
                if match := next((e for e in target[field] if e[key] == entry[key]), None):
                    merge(match, entry)
                else:
                    target[field].append(copy.deepcopy(entry))
        else:
            target[field] = copy.deepcopy(value)


def job_patches(spec: Json) -> Iterator[tuple[str, Json]]:
    """Yield each patch to a Job's template, with its job. Older CRDs have the first two fields."""
    for field in ("podSpecOverrides", "podTemplateOverrides"):
        for override in spec.get(field, ()):
            pod = {key: value for key, value in override.items() if key != "targetJobs"}
            pod = {"spec": pod} if field == "podSpecOverrides" else pod
            for target in override["targetJobs"]:
                yield target["name"], {"spec": {"template": pod}}
    for template in _templates(spec):
        for job in template.get("spec", {}).get("replicatedJobs", ()):
            yield job["name"], job.get("template", {})


def _templates(spec: Json) -> list[Json]:
    patches = spec.get("runtimePatches", ())
    return [patch.get("trainingRuntimeSpec", {}).get("template", {}) for patch in patches]


def patch_template(template: Json, spec: Json) -> None:
    for source in (spec, *(each.get("metadata", {}) for each in _templates(spec))):
        entries = {field: source[field] for field in ("labels", "annotations") if field in source}
        merge(template, {"metadata": entries})
    for name, patch in job_patches(spec):
        for job in template["spec"]["replicatedJobs"]:
            if job["name"] == name:
                merge(job["template"], patch)
