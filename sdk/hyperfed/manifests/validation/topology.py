"""Checks Kueue's topology annotations on a pod template, by the rules of Kueue's webhook."""

from collections.abc import Mapping

from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import Report, at, show
from hyperfed.topology.constraints import (
    GROUP_NAME,
    PREFERRED_LEVEL,
    REQUIRED_LEVEL,
    SLICE_LAYERS,
    SLICE_LEVEL,
    SLICE_SIZE,
    UNCONSTRAINED,
    whole_number,
)


def check_topology(annotations: Mapping[str, str], path: str, report: Report) -> None:
    def refuse(key: str, message: str, hint: str = "") -> None:
        report.error_unless_stored(at(path, key), message, hint)

    modes = [key for key in (REQUIRED_LEVEL, PREFERRED_LEVEL, UNCONSTRAINED) if key in annotations]
    if len(modes) > 1:
        refuse(modes[1], f"can't stand beside {modes[0]}")
    for key in (REQUIRED_LEVEL, PREFERRED_LEVEL, SLICE_LEVEL):
        if key in annotations and (fault := names.label_key(annotations[key])):
            refuse(key, f"must be the key of a node label: {fault}")
    for key, other in ((SLICE_LEVEL, SLICE_SIZE), (SLICE_SIZE, SLICE_LEVEL)):
        if key in annotations and other not in annotations:
            refuse(key, f"needs {other} beside it")
    if SLICE_SIZE in annotations and not whole_number(annotations[SLICE_SIZE]):
        refuse(SLICE_SIZE, f"{show(annotations[SLICE_SIZE])} is not a positive number of pods")
    if GROUP_NAME in annotations and not {REQUIRED_LEVEL, PREFERRED_LEVEL}.intersection(modes):
        refuse(GROUP_NAME, "needs a required or a preferred topology beside it")
    if SLICE_LAYERS in annotations:
        refuse(SLICE_LAYERS, "isn't supported", f"use {SLICE_LEVEL} for one layer of slices")


def warn_of_misplaced(annotations: Mapping[str, str], report: Report) -> None:
    """`annotations` are those of the job itself."""
    for key in (REQUIRED_LEVEL, PREFERRED_LEVEL, SLICE_LEVEL):
        if key in annotations:
            where = at("metadata.annotations", key)
            report.warn(where, "has no effect here", "put it on a pod template")
