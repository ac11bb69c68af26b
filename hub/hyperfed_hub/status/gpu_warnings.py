"""Warns of an annotation `gpu-types` or `gpus` that can't do what its author meant."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from hyperfed.errors import Problem
from hyperfed.gpu_types import unknown_types
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests.validation.annotations import PREFIX, path_of, read_options
from hyperfed.registry import FLOW_KINDS, kind_of

_MOST_OBJECTS = 20
"""A sweep has the same annotation on thousands of jobs."""


def gpu_type_warnings(
    objects: Iterable[Json], fleet_types: Callable[[], Collection[str]]
) -> Iterator[tuple[int, Problem]]:
    """Yield warnings with their objects' positions. Equal annotations are looked at once."""
    seen, existing = set[tuple[str, str]](), cache(fleet_types)
    for index, obj in enumerate(objects):
        notes = obj["metadata"].get("annotations", {})
        name = "gpus" if PREFIX + "gpus" in notes else "gpu-types"
        text = notes.get(PREFIX + name)
        if not text or (name, text) in seen or len(seen) == _MOST_OBJECTS:
            continue
        if not _takes_options(obj):
            continue
        seen.add((name, text))
        options, path = read_options({PREFIX + name: text}), path_of(name)
        if options.gpu_types and _has_no_gpu_pods(obj):
            yield index, Problem("has no effect, since no pod asks for a GPU", path)
        wanted = options.gpu_types or {
            each.gpu_type: None for each in options.gpus if each.gpu_type
        }
        if wanted and (unknown := unknown_types(wanted, existing())):
            yield index, Problem(unknown, path, "see `hyperfed get gpus`")


def _takes_options(obj: Json) -> bool:
    return (kind := kind_of(obj)).workload or kind in FLOW_KINDS


def _has_no_gpu_pods(obj: Json) -> bool:
    groups = read_workload(obj).groups.values() if kind_of(obj).workload else ()
    # A job may get its pods from another object, which is known only in each cluster.
    known = any(any(group.template.job.pod_templates()) for group in groups)
    return known and not any(group.template.gpu_pod_sets for group in groups)
