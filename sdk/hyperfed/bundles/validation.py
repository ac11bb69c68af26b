"""Checks that the pods of a workload which is otherwise valid can be given a workdir."""

import posixpath
from collections.abc import Iterator

from hyperfed.bundles.delivery import FOLDER, MOUNT_PATH, NAME
from hyperfed.bundles.pods import working_dir
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation.annotations import path_of
from hyperfed.manifests.validation.report import Report, show
from hyperfed.registry import TRAINJOB, Kind

_PATH = path_of("workdir")
_INSTEAD = "put the code in the image or on a volume"


def check_workdir(obj: Json, kind: Kind, report: Report) -> None:
    if not kind.workload:
        return  # A flow's steps are checked as the jobs that they become.
    if kind is TRAINJOB:
        message = "isn't for a TrainJob, since Trainer lets no job add an init container"
        report.error(_PATH, message, f"use a JobSet or a HyperJob, or {_INSTEAD}")
        return
    parts = list(kind.adapter.components(obj).parts())
    if kind.defined:
        closed = [part.name for part in parts if not (part.spec_at and part.metadata_at)]
    else:
        # Such a part only serves the others, as a RayJob's submitter does.
        parts, closed = [part for part in parts if part.spec_at], []
    if closed or not parts:
        which = f"none for {closed[0]}" if closed else "none"
        message = f"needs pod templates that the hub can edit, and this {kind.name} has {which}"
        report.error(_PATH, message, _INSTEAD)
        return
    for part in {part.spec_at: part for part in reversed(parts)}.values():
        spec = part.template["spec"]
        for fault in dict.fromkeys(_faults(spec)):
            report.error(_PATH, f"can't be given to the pods of {part.name}: {fault}")
        for container in _items(spec, "containers")[:1]:
            if not _is_in_copy(folder := working_dir(container)):
                message = f"the pods of {part.name} start in their own workingDir, {show(folder)}"
                report.warn(_PATH, message, f"the copy is in {FOLDER}")


def _faults(spec: Json) -> Iterator[str]:
    main = _items(spec, "containers")
    containers = [*_items(spec, "initContainers"), *main]
    if not (main and main[0].get("image")):
        yield "their first container names no image"
    if any(each.get("name") == NAME for each in (*containers, *_items(spec, "volumes"))):
        yield f"the name {NAME} is needed for its init container and its volume"
    for container in containers:
        own = str(container.get("workingDir") or "")
        if not (own.startswith("/") or _is_in_copy(working_dir(container))):
            yield f"the workingDir {show(own)} leads out of the copy"
        for mount in _items(container, "volumeMounts"):
            path = posixpath.normpath("/" + str(mount.get("mountPath")).lstrip("/"))
            if path in (MOUNT_PATH, FOLDER):
                yield f"a volume at {path} would hide the copy"


def _is_in_copy(path: str) -> bool:
    return f"{path}/".startswith(f"{FOLDER}/")


def _items(owner: Json, field: str) -> list[Json]:
    return [item for _, item in mappings_at(owner, field, "")]
