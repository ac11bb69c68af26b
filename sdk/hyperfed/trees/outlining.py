"""Runs a definition on an object, and stores the result on the object as its outline.

The outline is an annotation with the object's components and status rules. Hub and agent read it in
place of the definition.
"""

from collections import Counter
from collections.abc import Container, Sequence
from functools import reduce

from hyperfed import marks
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined import stored_outline
from hyperfed.kinds.parts import Component, Part, Path, value_at
from hyperfed.kinds.paths import with_entries, without
from hyperfed.manifests.parsing.plain import mappings_at, plain_copy
from hyperfed.manifests.validation import labels
from hyperfed.manifests.validation.pod_fields import check_fields, known_fields
from hyperfed.manifests.validation.pod_template import check_pod_spec
from hyperfed.manifests.validation.report import Report, at
from hyperfed.manifests.validation.workloads import check_pod_count
from hyperfed.trees.definition import Definition
from hyperfed.trees.extraction import Extraction

_MAX_BYTES = 128 * 1024
"""Half of what Kubernetes allows for all annotations of an object."""


def with_outline(obj: Json, definition: Definition, *, for_tree: bool = False) -> Json:
    """Return a copy with the annotation. A built-in kind needs none. Raises InvalidError.

    It may wait for jq for seconds, so a server calls it in a thread.
    """
    if not definition.kind.defined:
        return obj
    obj = without(obj, ("metadata", "annotations", marks.OUTLINE))
    found = Extraction(obj, definition)
    parts = list(found.root.parts())
    check_parts(obj, parts, for_tree=for_tree)
    # Marks in a shared template can't tell its parts apart, but their selectors can.
    users = Counter(part.metadata_at for part in parts)
    unmarked = {p.name for p in parts if p.metadata_at is None or users[p.metadata_at] > 1}
    selectors = {name: tests for name, tests in found.selectors.items() if name in unmarked}
    root = _without_marks(found.root, selectors)
    text = stored_outline.encode(root, definition.root["statusDefinition"], selectors)
    if len(text.encode()) > _MAX_BYTES:
        message = f"what its definition finds is over the limit of {_MAX_BYTES // 1024} KiB"
        raise InvalidError([Problem(message, "spec")])
    return with_entries(obj, ("metadata", "annotations"), {marks.OUTLINE: text})


def check_parts(obj: Json, parts: Sequence[Part], *, for_tree: bool = False) -> None:
    """Validate the pods of each part, without running jq. Raises InvalidError."""
    report = Report(for_tree=for_tree)
    check_pod_count(sum(part.pods for part in parts), "spec", report)
    for part in parts:
        _check_pods(obj, part, report)
    if report.errors:
        raise InvalidError(dict.fromkeys(report.errors))


def _without_marks(component: Component, names: Container[str]) -> Component:
    part = component.part
    return component._replace(
        part=part._replace(metadata_at=None) if part and part.name in names else part,
        children=tuple(_without_marks(child, names) for child in component.children),
    )


def _written(path: Path | None, part: Part) -> str:
    return at("spec", f"pods of {part.name}") if path is None else reduce(at, path, "")


def _check_pods(obj: Json, part: Part, report: Report) -> None:
    """Check the fields that placement reads. What an operator would fill in may be missing."""
    where = _written(part.metadata_at, part)
    metadata = plain_copy(part.template["metadata"])
    if part.metadata_at and not isinstance(value_at(obj, part.metadata_at), dict | None):
        report.error(where, "must be a mapping")
    check_fields({"metadata": metadata}, "PodTemplateSpec", where.removesuffix(".metadata"), report)
    if not report.errors:
        labels.check_labels(metadata.get("labels", {}), f"{where}.labels", report)
    known = known_fields("PodSpec")
    spec = plain_copy({key: item for key, item in part.template["spec"].items() if key in known})
    spec["containers"] = spec.get("containers") or [{}]
    mounted: list[str] = []
    for field in ("containers", "initContainers"):
        for index, (_, container) in enumerate(mappings_at(spec, field, "")):
            container["name"] = container.get("name") or f"unnamed-{field.lower()}-{index}"
            container["image"] = container.get("image") or "unknown"
            mounted += (str(m.get("name")) for _, m in mappings_at(container, "volumeMounts", ""))
    check_pod_spec(spec, _written(part.spec_at, part), report, mounted)
