"""Reads and writes a TrainJob's patches to its runtime, in the field that each release has.

Here a patch is always to the template of one Job, which is the form that `runtimePatches` have.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.trainjob.runtimes import Release

FIELDS = ("podSpecOverrides", "podTemplateOverrides", "runtimePatches")
MANAGER = "hyperfed.io/hub"
METADATA = ("labels", "annotations")

POD_FIELDS = {
    **dict.fromkeys(("serviceAccountName", "nodeSelector", "tolerations"), Release.V2_0),
    **dict.fromkeys(("volumes", "initContainers", "containers", "schedulingGates"), Release.V2_0),
    **dict.fromkeys(("affinity", "imagePullSecrets"), Release.V2_1),
    "securityContext": Release.V2_2,
    "terminationGracePeriodSeconds": Release.V2_3,
}
"""What a patch can set in a pod's spec, and since which release."""
CONTAINER_FIELDS = {
    **dict.fromkeys(("name", "env", "volumeMounts"), Release.V2_0),
    "securityContext": Release.V2_2,
}

_MERGE_KEYS = {
    **dict.fromkeys(("initContainers", "containers", "env", "volumes"), "name"),
    **dict.fromkeys(("imagePullSecrets", "schedulingGates"), "name"),
    "volumeMounts": "mountPath",
}


def merged(base: Any, patch: Any, field: str = "") -> Any:
    """Apply Kubernetes' strategic merge, for the fields that a TrainJob can patch."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merged(base.get(key), value, key) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list) and (key := _MERGE_KEYS.get(field)):
        entries = {entry.get(key): entry for entry in base}
        for entry in patch:
            entries[entry.get(key)] = merged(entries.get(entry.get(key)), entry)
        return list(entries.values())
    return patch


def of_pods(template: Json) -> Json:
    """Return the patch that does no more than patch the pod template."""
    return {"spec": {"template": template}}


def pod_spec_of(patch: Json) -> Json:
    return value_at(patch, ("spec", "template", "spec")) or {}


def listed(spec: Json) -> Iterator[tuple[str, Json]]:
    """Yield the name of a replicated job and a patch to it, in the order that they apply."""
    for field in FIELDS[:2]:
        for override in spec.get(field) or ():
            own = {key: value for key, value in override.items() if key != "targetJobs"}
            patch = of_pods({"spec": own} if field == FIELDS[0] else own)
            yield from ((target["name"], patch) for target in override["targetJobs"])
    for template in _set_templates(spec):
        for job in value_at(template, ("spec", "replicatedJobs")) or ():
            yield job["name"], job.get("template") or {}


def _set_templates(spec: Json) -> Iterator[Json]:
    for patch in spec.get("runtimePatches") or ():
        yield value_at(patch, ("trainingRuntimeSpec", "template")) or {}


def by_job(spec: Json) -> dict[str, Json]:
    """Return one patch for each replicated job, with the effect of all that name it."""
    folded: dict[str, Json] = {}
    for name, patch in listed(spec):
        folded[name] = merged(folded.get(name), patch)
    return folded


def set_metadata(spec: Json) -> Json:
    """Return the labels and annotations that the TrainJob adds to its JobSet."""
    added: Json = {}
    for holder in (spec, *(each.get("metadata") or {} for each in _set_templates(spec))):
        added = merged(added, {field: holder[field] for field in METADATA if holder.get(field)})
    return added


def needs(patch: Json) -> Iterator[tuple[str, Release]]:
    """Yield what a patch sets, in words, each with the first release that can."""
    if patch.get("metadata"):
        yield "a Job's metadata", Release.V2_2
    if value_at(patch, ("spec", "template", "metadata")):
        yield "a pod's metadata", Release.V2_1
    pod = pod_spec_of(patch)
    yield from ((f"a pod's {field}", POD_FIELDS[field]) for field in pod)
    for container in (*pod.get("initContainers", ()), *pod.get("containers", ())):
        yield from ((f"a container's {field}", CONTAINER_FIELDS[field]) for field in container)


def written(spec: Json, release: Release, added: Mapping[str, Json]) -> Json:
    """Return the spec with its own patches and then the `added` ones, in the release's field."""
    field = FIELDS[min(release, Release.V2_2)]
    # The first release lets only one entry name each job.
    kept = spec.get(field, []) if release > Release.V2_0 else []
    others = {key: value for key, value in spec.items() if not (kept and key == field)}
    patches = merged(by_job(others), dict(added))
    metadata = set_metadata(others)
    rest = {key: value for key, value in spec.items() if key not in (*FIELDS, *METADATA)}
    if release >= Release.V2_2:
        jobs = [{"name": name, "template": patch} for name, patch in patches.items()]
        template = {"spec": {"replicatedJobs": jobs}} | ({"metadata": metadata} if metadata else {})
        own = {"manager": MANAGER, "trainingRuntimeSpec": {"template": template}}
        return rest | {field: [*kept, own]}
    overrides = [
        {"targetJobs": [{"name": name}]}
        | (value_at(patch, ("spec", "template")) or {} if release else pod_spec_of(patch))
        for name, patch in patches.items()
    ]
    return rest | metadata | {field: [*kept, *overrides]}
