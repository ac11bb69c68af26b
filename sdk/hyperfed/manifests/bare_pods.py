"""Turns a Pod that a user wrote into the workload that runs one such pod.

The hub may have to start a pod again, or elsewhere, which only a controller's object allows.
"""

from dataclasses import replace
from typing import Any

from hyperfed.errors import Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.annotations import PREFIX
from hyperfed.registry import BATCH_JOB, DEPLOYMENT, kind_of

_NAME_PREFIX = "pod-"
"""Keeps `apply` and `delete` off a Job or a Deployment that has the Pod's name."""
_SELECTED_BY = "hyperfed.io/pod"
_BACKOFF_LIMITS = {"Never": 0, "OnFailure": 2**31 - 1}


def is_bare_pod(obj: Any) -> bool:
    """Whether it is a Pod without an owner. One that has an owner would run twice."""
    if not isinstance(obj, dict) or (obj.get("apiVersion"), obj.get("kind")) != ("v1", "Pod"):
        return False
    return not mapping_at(obj, "metadata").get("ownerReferences")


def workload_of(pod: Json) -> Json:
    """Return a batch Job if the Pod can end, or else a Deployment. Nothing has been checked yet."""
    metadata, spec = dict(mapping_at(pod, "metadata")), pod.get("spec")
    name = metadata.get("name") or metadata.get("generateName")
    host = metadata.get("name")
    if isinstance(spec, dict) and isinstance(host, str) and not names.dns_label(host):
        spec = spec | {"hostname": spec.get("hostname") or host}
    for field in ("name", "generateName"):
        if metadata.get(field) and isinstance(metadata[field], str):
            metadata[field] = _NAME_PREFIX + metadata[field]
    labels, notes = mapping_at(metadata, "labels"), mapping_at(metadata, "annotations")
    own = {key: value for key, value in notes.items() if not str(key).startswith(PREFIX)}
    if own:
        metadata["annotations"] = {key: value for key, value in notes.items() if key not in own}
    template: Json = {"metadata": {"labels": labels, "annotations": own}, "spec": spec}
    restart = mapping_at(pod, "spec").get("restartPolicy")
    if isinstance(restart, str) and restart in _BACKOFF_LIMITS:
        kind, around = BATCH_JOB, Json(backoffLimit=_BACKOFF_LIMITS[restart])
    else:
        value = name[: names.MAX_LABEL].rstrip("-.") if isinstance(name, str) else ""
        selector = {_SELECTED_BY: "" if names.label_value(value) else value}
        template["metadata"]["labels"] = labels | selector
        # A rolling update would need a second set of GPUs.
        around = {"selector": {"matchLabels": selector}, "strategy": {"type": "Recreate"}}
        kind = DEPLOYMENT
    wrapped = {"metadata": metadata, "spec": around | {"template": template}}
    return pod | {"apiVersion": kind.api_version, "kind": kind.name} | wrapped


def renaming(workload: Json) -> Problem:
    """Return the warning that tells the user under which name to look for a checked Pod."""
    name = workload["metadata"].get("name") or workload["metadata"]["generateName"]
    return Problem(f"this Pod runs as {kind_of(workload).key}/{name}", "kind")


def as_written(problem: Problem) -> Problem:
    """Return a problem of the workload with the path that the field has in the Pod."""
    return replace(problem, path=problem.path.removeprefix("spec.template."))
