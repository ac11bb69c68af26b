"""Warns of a `gpu-types` annotation that can't do what its author meant."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from hyperfed import marks
from hyperfed.errors import Problem
from hyperfed.gpu_types import unknown_types
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests.validation.annotations import path_of, read_options
from hyperfed.registry import FLOW_KINDS, kind_of

_MOST_OBJECTS = 20
"""A sweep has the same annotation on thousands of jobs."""


def gpu_type_warnings(
    objects: Iterable[Json], fleet_types: Callable[[], Collection[str]]
) -> Iterator[tuple[int, Problem]]:
    """Yield warnings with their objects' positions. Equal annotations are looked at once."""
    seen, existing, path = set[str](), cache(fleet_types), path_of("gpu-types")
    for index, obj in enumerate(objects):
        text = obj["metadata"].get("annotations", {}).get(marks.GPU_TYPES)
        if not text or text in seen or len(seen) == _MOST_OBJECTS or not _takes_options(obj):
            continue
        seen.add(text)
        if _has_no_gpu_pods(obj):
            yield index, Problem("has no effect, since no pod asks for a GPU", path)
        if unknown := unknown_types(read_options({marks.GPU_TYPES: text}).gpu_types, existing()):
            yield index, Problem(unknown, path, "see `hyperfed get gpus`")


def _takes_options(obj: Json) -> bool:
    return (kind := kind_of(obj)).workload or kind in FLOW_KINDS


def _has_no_gpu_pods(obj: Json) -> bool:
    groups = read_workload(obj).groups.values() if kind_of(obj).workload else ()
    # A job may get its pods from another object, which is known only in each cluster.
    known = any(any(group.template.job.pod_templates()) for group in groups)
    return known and not any(group.template.gpu_pod_sets for group in groups)
