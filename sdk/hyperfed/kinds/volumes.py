"""The claims that a Volcano Job describes under `volumes[].volumeClaim`.

Volcano would make each anew with the job, and delete it with the job. So the member gets the claim
as an object of its own, and a job that names it.
"""

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import Template, digest_of
from hyperfed.registry import VCJOB

CLAIM_KIND = "PersistentVolumeClaim"


def _described(spec: Json) -> list[Json]:
    return [volume for volume in spec.get("volumes", ()) if "volumeClaim" in volume]


def _name(uid: str, job: str, volume: Json) -> str:
    return f"{job}-pvc-{digest_of([uid, volume['mountPath']])[:12]}"


def claim_specs(uid: str, job: str, template: Template) -> dict[str, Json]:
    """By the claim's name, which is the same for every attempt of a workload's child."""
    volumes = _described(template.spec) if template.kind is VCJOB else ()
    return {_name(uid, job, volume): volume["volumeClaim"] for volume in volumes}


def naming_claims(uid: str, job: str, spec: Json) -> Json:
    volumes = [
        {"mountPath": volume["mountPath"], "volumeClaimName": _name(uid, job, volume)}
        if "volumeClaim" in volume
        else volume
        for volume in spec["volumes"]
    ]
    return spec | {"volumes": volumes}
