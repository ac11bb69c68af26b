"""The claims that a job describes: a Volcano Job's `volumeClaim`s, a JobSet's claim templates.

The operator would make each anew with the job, and delete it with the job. So the member gets the
claim as an object of its own, and a job that names it.
"""

from collections.abc import Iterator

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import with_value, without
from hyperfed.kinds.template import Template, digest_of
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.registry import JOBSET, VCJOB

CLAIM_KIND = "PersistentVolumeClaim"
_POLICIES = "volumeClaimPolicies"


def _name(uid: str, job: str, volume: str) -> str:
    """The same for every attempt of a workload's child."""
    return f"{job}-pvc-{digest_of([uid, volume])[:12]}"


def _is_retained(policy: Json) -> bool:
    return bool(value_at(policy, ("retentionPolicy", "whenDeleted")) == "Retain")


def _in_jobset(spec: Json, *, retained: bool) -> Iterator[tuple[str, Json]]:
    """Each claim template, after the name of its volume."""
    for policy in spec.get(_POLICIES, ()):
        for _, claim in mappings_at(policy, "templates", ""):
            if _is_retained(policy) == retained:
                yield str(mapping_at(claim, "metadata").get("name")), claim


def own_claims(uid: str, job: str, template: Template) -> dict[str, Json]:
    """The `metadata` and `spec` of those that the agent makes, by name."""
    described: list[tuple[str, Json]] = []
    if template.kind is VCJOB:
        volumes = (volume for volume in template.spec.get("volumes", ()) if "volumeClaim" in volume)
        described = [(volume["mountPath"], {"spec": volume["volumeClaim"]}) for volume in volumes]
    elif template.kind is JOBSET:
        described = list(_in_jobset(template.spec, retained=False))
    return {
        _name(uid, job, volume): {field: mapping_at(claim, field) for field in ("metadata", "spec")}
        for volume, claim in described
    }


def claim_names(uid: str, job: str, template: Template) -> list[str]:
    """With those that JobSet makes and is told to retain, which hold its data just as well."""
    retained = _in_jobset(template.spec, retained=True) if template.kind is JOBSET else ()
    return [*own_claims(uid, job, template), *(f"{volume}-{job}" for volume, _ in retained)]


def naming_claims(uid: str, job: str, manifest: Json) -> Json:
    """The job that mounts `own_claims`, in place of describing them."""
    if manifest["kind"] == JOBSET.name:
        return manifest | {"spec": _jobset_naming(uid, job, manifest["spec"])}
    volumes = [
        {"mountPath": volume["mountPath"], "volumeClaimName": _name(uid, job, volume["mountPath"])}
        if "volumeClaim" in volume
        else volume
        for volume in manifest["spec"]["volumes"]
    ]
    return with_value(manifest, ("spec", "volumes"), volumes)


def _jobset_naming(uid: str, job: str, spec: Json) -> Json:
    """As JobSet does, it gives a volume only to the pods that mount it."""
    volumes = [volume for volume, _ in _in_jobset(spec, retained=False)]
    for position in range(len(spec["replicatedJobs"])):
        path = ("replicatedJobs", position, "template", "spec", "template", "spec")
        pod = value_at(spec, path)
        containers = (*pod.get("initContainers", ()), *pod["containers"])
        mounted = {mount["name"] for each in containers for mount in each.get("volumeMounts", ())}
        if added := [
            {"name": volume, "persistentVolumeClaim": {"claimName": _name(uid, job, volume)}}
            for volume in volumes
            if volume in mounted
        ]:
            spec = with_value(spec, (*path, "volumes"), [*pod.get("volumes", ()), *added])
    retained = list(filter(_is_retained, spec[_POLICIES]))
    return spec | {_POLICIES: retained} if retained else without(spec, (_POLICIES,))
