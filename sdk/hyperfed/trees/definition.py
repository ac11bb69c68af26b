"""Reads and validates a Karta definition, which says where a kind keeps its pods and status."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hyperfed import queries, registry
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined import statuses
from hyperfed.kinds.parts import value_at
from hyperfed.manifests.parsing.plain import plain_copy
from hyperfed.manifests.validation.report import Report, show
from hyperfed.manifests.validation.structure import validate
from hyperfed.trees.karta import Body

_STRUCTURE = "spec.structureDefinition"
_ROOT = f"{_STRUCTURE}.rootComponent"
_FORMS = ("podTemplateSpecPath", "podSpecPath", "fragmentedPodSpecDefinition")


@dataclass(frozen=True, slots=True)
class Definition:
    kind: registry.Kind
    """The kind that it describes, which may be a built-in one."""
    api_version: str
    name: str
    """The name of the definition itself, if it has one."""
    root: Json
    children: tuple[Json, ...]
    warnings: tuple[Problem, ...] = ()

    def describes(self, obj: Json) -> bool:
        return (obj.get("apiVersion"), obj.get("kind")) == (self.api_version, self.kind.name)


def read_definition(obj: Json) -> Definition:
    """Read a Karta or a ResourceInterface. Raises InvalidError with every fault and its path."""
    body, report = plain_copy({"spec": obj.get("spec")}), Report()
    if not validate(Body, body, report):
        raise InvalidError(report.errors)
    structure = body["spec"]["structureDefinition"]
    root, children = structure["rootComponent"], structure.get("childComponents", [])
    components = {_ROOT: root} | {
        f"{_STRUCTURE}.childComponents[{index}]": child for index, child in enumerate(children)
    }
    described = _described(root, report)
    _check_owners(components, report)
    for path, component in components.items():
        _check_component(component, path, report)
    _check_status(root, report)
    _check_gangs(body["spec"], [item["name"] for item in components.values()], report)
    _check_syntax(components, report)
    if report.errors or not described:
        raise InvalidError(report.errors)
    name = str(value_at(obj, ("metadata", "name")) or "")
    return Definition(*described, name, root, tuple(children), tuple(report.warnings))


def _described(root: Json, report: Report) -> tuple[registry.Kind, str] | None:
    if not (given := root.get("kind")):
        report.error(f"{_ROOT}.kind", "is required")
        return None
    version = "/".join(filter(None, (given.get("group"), given["version"])))
    try:
        kind = registry.builtin_kind(version, given["kind"])
        kind = kind or registry.defined_kind(version, given["kind"])
    except InvalidError as error:
        report.errors += (replace(problem, path=f"{_ROOT}.kind") for problem in error.problems)
        return None
    if not kind.workload:
        report.error(f"{_ROOT}.kind", f"a {kind.name} is no workload")
    return kind, version


def _check_owners(components: Mapping[str, Json], report: Report) -> None:
    report.unique((f"{path}.name", item["name"]) for path, item in components.items())
    owners = {item["name"]: item.get("ownerRef") for item in components.values()}
    named: set[str] = set()
    for path, item in components.items():
        where, chain = f"{path}.ownerRef", [item["name"]]
        while (owner := owners.get(chain[-1])) and owner not in chain:
            chain.append(owner)
        if owner == chain[0]:
            if owner not in named:
                cycle = " -> ".join(map(show, [*chain, owner]))
                report.error(where, f"the owners form a cycle: {cycle}")
            named.update(chain)
        elif path == _ROOT:
            report.expect(where, "the root can't have an owner" if item.get("ownerRef") else "")
        elif not item.get("ownerRef"):
            report.error(where, "is required")
        else:
            report.among(where, item["ownerRef"], owners, "component")


def _check_component(component: Json, path: str, report: Report) -> None:
    spec = component.get("specDefinition", {})
    if len(forms := [form for form in _FORMS if form in spec]) > 1:
        report.error(f"{path}.specDefinition", f"has {' and '.join(forms)}", "keep one of them")
    if "metadataPath" in spec and "podSpecPath" not in spec:
        report.warn(f"{path}.specDefinition.metadataPath", "is ignored without podSpecPath")
    selected = "componentInstanceSelector" in component.get("podSelector", {})
    if selected != ("instanceIdPath" in component):
        message = "instanceIdPath and podSelector.componentInstanceSelector go together"
        report.error(f"{path}.{'podSelector' if selected else 'instanceIdPath'}", message)
    if "suspendDefinition" in component:
        message = "is not used: hyperfed suspends a workload by removing it from its cluster"
        report.warn(f"{path}.suspendDefinition", message)
    if "statusDefinition" in component and path != _ROOT:
        report.warn(f"{path}.statusDefinition", "is not used: only the root has a status")


def _check_status(root: Json, report: Report) -> None:
    path = f"{_ROOT}.statusDefinition"
    if (rules := root.get("statusDefinition")) is None:
        report.error(path, "is required")
        return
    for status, matchers in rules.get("statusMappings", {}).items():
        for index, matcher in enumerate(matchers):
            where = f"{path}.statusMappings.{status}[{index}]"
            for test in ("Phase", "Conditions"):
                if matcher.get(f"by{test}") and (need := f"{test.lower()}Definition") not in rules:
                    report.warn(f"{where}.by{test}", f"never matches without a {need}")


def _check_gangs(spec: Json, names: list[str], report: Report) -> None:
    path = "spec.optimizationInstructions.gangScheduling"
    gangs = value_at(spec, ("optimizationInstructions", "gangScheduling", "podGroups")) or ()
    for index, gang in enumerate(gangs):
        for position, member in enumerate(gang.get("members", ())):
            where = f"{path}.podGroups[{index}].members[{position}].componentName"
            report.among(where, member["componentName"], names, "component")
    if gangs:
        report.warn(path, "is not used: hyperfed places the whole workload as one gang")


def paths_in(value: Json, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the expression in each field whose name ends in Path, with the field's path."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from paths_in(item, f"{path}{key}.")
        elif key.endswith("Path"):
            yield path + key, item


def _check_syntax(components: Mapping[str, Json], report: Report) -> None:
    found = [pair for path, item in components.items() for pair in paths_in(item, f"{path}.")]
    rules = components[_ROOT].get("statusDefinition", {})
    found += ((f"{_ROOT}.statusDefinition.{at}", e) for at, e in statuses.expressions_of(rules))
    try:
        faults = queries.syntax_faults(expression for _, expression in found)
    except queries.RunawayError as error:
        faults = {error.expression: f"it {error}"}
    for path, expression in found:
        if expression in faults:
            report.error(path, f"is not usable as jq: {faults[expression]}")
