"""Notes on a HyperJob how many GPUs its claim templates ask for, where a split needs to know.

A split's size must follow from the HyperJob alone, or an edit of a template would resize a job
that runs.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from hyperfed.dra.accelerators import resource_of
from hyperfed.dra.claims import ALL, TEMPLATE, content_of, read_spec
from hyperfed.kinds.parts import value_at
from hyperfed.registry import HYPERJOB

CLAIMED_GPUS = "hyperfed.io/claimed-gpus"

_MALFORMED = (ValueError, TypeError, AttributeError, KeyError)
"""These objects aren't checked yet. Their faults are reported when they are."""


def gpus_by_template(objects: Iterable[Any], namespace: str | None) -> dict[tuple[str, str], int]:
    """By namespace and name. Templates whose number depends on the node are left out."""
    found = {}
    for obj in objects:
        if isinstance(obj, dict) and obj.get("kind") == TEMPLATE:
            with suppress(*_MALFORMED):
                counts = [
                    {
                        (c.devices if c.devices != ALL else None) if _is_gpu(c.device_class) else 0
                        for c in request
                    }
                    for request in read_spec(content_of(obj)).requests
                ]
                if all(len(each) == 1 and None not in each for each in counts):
                    found[_key(obj, obj["metadata"]["name"], namespace)] = sum(
                        e.pop() or 0 for e in counts
                    )
    return found


def _is_gpu(device_class: str) -> bool:
    """A driver names its main class after itself."""
    return bool(resource_of(device_class)) or device_class == "mig.nvidia.com"


def _key(obj: Any, name: str, namespace: str | None) -> tuple[str, str]:
    return obj["metadata"].get("namespace") or namespace or "default", name


def with_claimed_gpus(
    obj: Any, templates: Mapping[tuple[str, str], int], namespace: str | None
) -> Any:
    """Return the object, with the annotation if it needs one and has none."""
    with suppress(*_MALFORMED):
        if not templates or obj["kind"] != HYPERJOB.name:
            return obj
        names = {
            claim.get("resourceClaimTemplateName")
            for group in obj["spec"]["replicatedJobs"]
            if "accelerators" in (group.get("splitPolicy") or {})
            for task in group["templateSpec"]["tasks"]
            for claim in value_at(task, ("template", "spec", "resourceClaims")) or ()
        }
        counts = {name: templates.get(_key(obj, name, namespace), 0) for name in names}
        notes = obj["metadata"].get("annotations") or {}
        text = ",".join(f"{name}={count}" for name, count in sorted(counts.items()) if count)
        if text and CLAIMED_GPUS not in notes:
            obj = copy(obj)
            obj["metadata"] = obj["metadata"] | {"annotations": notes | {CLAIMED_GPUS: text}}
    return obj
