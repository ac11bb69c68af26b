"""Validates Karta definitions, and applies one to a workload of the kind that it adds."""

import re
from collections.abc import Iterable

from hyperfed import registry
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.reading import parts_of
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.fields import Manifest
from hyperfed.manifests.validation.report import Report, show


class DefinitionManifest(Manifest):
    spec: Json


def is_definition(obj: object) -> bool:
    named = (obj.get("apiVersion"), obj.get("kind")) if isinstance(obj, dict) else None
    return any(named == (kind.api_version, kind.name) for kind in registry.DEFINITIONS)


def needs_jq(obj: object) -> bool:
    """Whether checking it may wait for another process."""
    return is_definition(obj) or registry.is_foreign(obj)


def definition_for(obj: Json, definitions: Iterable[Json]) -> Json | None:
    """Return the last definition that describes the object's `apiVersion` and `kind`."""
    wanted = obj.get("apiVersion"), obj.get("kind")
    matching = [item for item in definitions if registry.described_type(item) == wanted]
    return matching[-1] if matching else None


def refuse_near_miss(obj: Json, definitions: Iterable[Json]) -> None:
    """Refuse an object that has no definition, with a hint, if its type is nearly that of one."""
    for api_version, name in map(registry.described_type, definitions):
        if name.lower() == obj["kind"].lower():
            message = f"{show(obj['kind'])} of {show(obj['apiVersion'])} has no definition"
            hint = f"did you mean apiVersion: {api_version}, kind: {name}?"
            raise InvalidError([Problem(message, "kind", hint)])


def name_if_nameless(definition: Json, _: Report) -> None:
    """Name a definition that has no name, as some that Karta publishes don't."""
    named = value_at(definition, tuple(registry.DESCRIBED_AT.split(".")))
    metadata = definition["metadata"]
    if isinstance(metadata, dict) and not metadata.keys() & {"name", "generateName"}:
        words = [value_at(named, (field,)) for field in ("group", "kind", "version")]
        name = re.sub("[^a-z0-9]+", "-", " ".join(str(word) for word in words if word).lower())
        metadata["name"] = name.strip("-") or "nameless"


def check_definition(obj: Json, report: Report) -> None:
    from hyperfed import trees  # Slow to import, and few files need it.

    if not report.sound("spec"):
        return
    try:
        definition = trees.read_definition(obj)
    except InvalidError as error:
        for problem in error.problems:
            report.error(problem.path, problem.message, problem.hint)
        return
    for problem in definition.warnings:
        report.warn(problem.path, problem.message, problem.hint)
    if not definition.kind.defined:
        message = f"{definition.kind.name} is built in, so only `tree -f` reads it by this"
        report.warn(registry.DESCRIBED_AT, message)


def outline(obj: Json, definition: Json, report: Report) -> None:
    """Give the object its outline. Only pods are checked: a member knows the kind's schema."""
    from hyperfed import trees

    workloads.check_annotations(obj, report)
    if not (report.sound("metadata") and report.sound("spec")):
        return
    try:
        read = trees.read_definition(definition)
        obj.update(trees.with_outline(obj, read, for_tree=report.for_tree))
    except InvalidError as error:
        hint = f"by the definition {definition['metadata'].get('name', '')}"
        for problem in error.problems:
            report.error(problem.path, problem.message, problem.hint or hint)
        return
    parts = parts_of(obj)
    for part in parts:
        if not part.readable:
            report.warn("spec", f"what the pods of {part.name} ask for can't be read")
    if not parts:
        report.warn("spec", "its definition finds no pods in it")
