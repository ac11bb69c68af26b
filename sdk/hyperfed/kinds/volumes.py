"""Turns the volume claims that a job describes into objects that outlast its attempts.

The operator would create each claim with the job, and delete it with the job. So the member gets
the claim as an object of its own, and a job that refers to it by name.
"""

from functools import partial

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import Template, digest_of
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.quantity import parse_quantity
from hyperfed.registry import kind_of

CLAIM_KIND = "PersistentVolumeClaim"
_INFIX = "-pvc-"


def _name(uid: str, job: str, volume: str) -> str:
    """Name a claim in the same way for every attempt of a child."""
    return f"{job}{_INFIX}{digest_of([uid, volume])[:12]}"


def job_of(claim: str) -> str:
    """Return the name of the job that mounts one of `own_claims`."""
    return claim.rpartition(_INFIX)[0]


def size_of(claim: Json) -> int:
    return parse_quantity(claim["spec"]["resources"]["requests"]["storage"])


def own_claims(uid: str, job: str, template: Template) -> dict[str, Json]:
    """Return the `metadata` and `spec` of the claims that the agent creates, by name."""
    adapter = template.kind.adapter
    return {
        _name(uid, job, volume): {field: mapping_at(claim, field) for field in ("metadata", "spec")}
        for volume, claim in (
            adapter.claim_templates(template.spec) if adapter.describes_claims else ()
        )
    }


def claim_names(uid: str, job: str, template: Template) -> list[str]:
    """Return the claims that hold the job's data: the agent's, and those the operator retains."""
    retained = template.kind.adapter.retained_claims(template.manifest, job)
    return [*own_claims(uid, job, template), *retained]


def naming_claims(uid: str, job: str, manifest: Json) -> Json:
    """Return the manifest that mounts `own_claims`, in place of describing them."""
    spec = kind_of(manifest).adapter.with_claim_names(manifest["spec"], partial(_name, uid, job))
    return manifest | {"spec": spec}
