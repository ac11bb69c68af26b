"""Reads and trims the control cluster's objects. It does no I/O."""

from enum import StrEnum

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.registry import BATCH_JOB, Kind

MARK = "bridge.hyperfed.io/state"
"""Annotation: the object's UID and its `Stage`. No CRD prunes it, and a copy's UID differs."""
MANAGER = "hyperfed.io/hub"
"""As `managedBy`, it keeps the control cluster's own operator off a job."""

_MANAGERS = (MANAGER, "kueue.x-k8s.io/multikueue")
_LOCAL_ANNOTATIONS = (
    MARK,
    "kubectl.kubernetes.io/last-applied-configuration",
    # An Argo CD that also manages a member would take the children there for its own.
    "argocd.argoproj.io/tracking-id",
)
_ENDS = {"Completed", "Complete", "Succeeded", "Succeed", "Failed", "Terminated"}
_BEGUN = {"Accepted", "Starting", "Running", "Restarting", "Suspended", "Aborted"}


class Stage(StrEnum):
    NEW = ""
    TAKEN = "Taken"
    FINISHED = "Finished"


def slim(obj: Json, kind: Kind) -> Json:
    """Drops what the bridge doesn't need, and restores the author's `apiVersion`."""
    metadata = dict(obj["metadata"])
    writers = metadata.pop("managedFields", None) or ()
    # Without a webhook, a CRD gives any version's fields under whichever version is asked for.
    written = (w.get("apiVersion") for w in writers if "f:spec" in w.get("fieldsV1", ()))
    versions = (kind.api_version, *kind.other_versions)
    version = next((v for v in written if v in versions), obj.get("apiVersion", kind.api_version))
    if notes := metadata.get("annotations"):
        metadata["annotations"] = {k: v for k, v in notes.items() if k != _LOCAL_ANNOTATIONS[1]}
    return obj | {"apiVersion": version, "kind": kind.name, "metadata": metadata}


def version_of(obj: Json) -> tuple[str, int]:
    """It changes with the spec, and not with the status that the bridge writes."""
    return obj["metadata"]["uid"], obj["metadata"].get("generation", 0)


def is_for_hub(obj: Json, kind: Kind) -> bool:
    metadata = obj["metadata"]
    # The control cluster may be a member too, and then holds children of the same kinds.
    if "deletionTimestamp" in metadata or marks.MANAGED in (metadata.get("labels") or ()):
        return False
    # Every cluster runs batch Jobs itself, unless they name another manager.
    return kind is not BATCH_JOB or value_at(obj, ("spec", "managedBy")) in _MANAGERS


def manifest_of(obj: Json) -> Json:
    """Returns the object as its author wrote it, for the hub to check."""
    metadata = obj["metadata"]
    kept = {key: metadata[key] for key in ("name", "namespace", "labels") if key in metadata}
    notes = metadata.get("annotations") or {}
    kept["annotations"] = {k: v for k, v in notes.items() if k not in _LOCAL_ANNOTATIONS}
    manifest = {key: value for key, value in obj.items() if key != "status"} | {"metadata": kept}
    if isinstance(spec := manifest.get("spec"), dict):
        manifest["spec"] = spec = _unmanaged(spec)
        if isinstance(policy := spec.get("runPolicy"), dict):
            spec["runPolicy"] = _unmanaged(policy)
    return manifest


def _unmanaged(fields: Json) -> Json:
    return {k: v for k, v in fields.items() if k != "managedBy" or v not in _MANAGERS}


def is_resumed(obj: Json) -> bool:
    word = value_at(obj, ("metadata", "annotations", marks.SUSPEND)) or ""
    return word.lower() == "false"


def marked_stage(obj: Json) -> Stage:
    metadata = obj["metadata"]
    mark = (metadata.get("annotations") or {}).get(MARK)
    return next((stage for stage in Stage if mark == mark_for(obj, stage)), Stage.NEW)


def mark_for(obj: Json, stage: Stage) -> str:
    return f"{obj['metadata']['uid']} {stage}"


def stage_of(obj: Json, *, own_status: bool) -> Stage:
    """Reads both the mark and the status, since `kubectl replace` wipes one and a CRD may prune the
    other.

    Without a status subresource the status is ignored: it may be a copy of another object's.
    """
    status = obj.get("status") if own_status else None
    said = [value_at(status, ("phase",)), value_at(status, ("state", "phase"))]
    said += [c.get("type") for c in conditions_in(status) if c.get("status") == "True"]
    words, marked = {word for word in said if isinstance(word, str)}, marked_stage(obj)
    if marked is Stage.FINISHED or words & _ENDS:
        return Stage.FINISHED
    return Stage.TAKEN if words & _BEGUN else marked


def conditions_in(status: object) -> list[Json]:
    found = status.get("conditions") if isinstance(status, dict) else None
    return [c for c in found if isinstance(c, dict)] if isinstance(found, list) else []
