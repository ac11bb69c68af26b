"""Runs a definition's expressions on an object, to find the object's components."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from hyperfed import queries
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined import statuses
from hyperfed.kinds.parts import Component, Part, Path, Scale, pod_template, value_at
from hyperfed.manifests.validation.fields import INT32_MAX
from hyperfed.manifests.validation.report import show
from hyperfed.trees.definition import Definition, paths_in

_FRAGMENTS = "specDefinition.fragmentedPodSpecDefinition"
_LOCATED = ("podTemplateSpecPath", "podSpecPath", "metadataPath", "labelsPath", "annotationsPath")


def _locating(expression: str) -> str:
    # The line break ends a comment.
    return f"path({expression}\n)"


def _iterated(expression: str) -> str:
    """Return the first list that the expression iterates over, such as `.a` in `.a[].b`."""
    return expression.partition("[]")[0]


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


class Extraction:
    """The components of one object. Building it raises InvalidError if they can't be read.

    `selectors` identify the pods of each part, as pairs of an expression and its value.
    """

    def __init__(self, obj: Json, definition: Definition) -> None:
        self.obj, self.definition = obj, definition
        self.selectors: dict[str, list[tuple[str, str | None]]] = {}
        self._names: set[str] = set()
        # The status rules are tried too, so that a runaway among them is refused now.
        wanted = [text for _, text in statuses.expressions_of(definition.root["statusDefinition"])]
        for component in (definition.root, *definition.children):
            for field, expression in paths_in(component):
                if not field.startswith("podSelector"):
                    wanted += expression, _iterated(expression)
                if field.endswith(_LOCATED):
                    wanted.append(_locating(expression))
        try:
            self.answers = queries.evaluate(wanted, obj)
        except queries.RunawayError as error:
            self._refuse(f"the expression {show(error.expression)} {error}")
        self.root = self._component(definition.root)

    def _refuse(self, message: str, hint: str = "") -> NoReturn:
        text = f"the definition of {self.definition.kind.name} can't read it: {message}"
        raise InvalidError([Problem(text, "spec", hint)]) from None

    def _results(self, component: Json, field: str) -> Sequence[Any]:
        if not (expression := value_at(component, tuple(field.split(".")))):
            return ()
        answer = self.answers[expression]
        # A list that the object leaves out is an empty one.
        if answer.error and self.answers[_iterated(expression)].values != [None]:
            self._refuse(f"{field} of {show(component['name'])}: {answer.error}")
        return answer.values

    def _value(self, component: Json, field: str, index: int, count: int) -> Any:
        """Return the value for one instance. Results are paired with instances by position."""
        values = self._results(component, field)
        if values and len(values) != count:
            self._refuse(
                f"{field} of {show(component['name'])} gives {len(values)} results "
                f"for {count} instance{'s' * (count != 1)}",
                "give one for each result of instanceIdPath, as in .groups[] | .replicas // 1",
            )
        return values[index] if values else None

    def _place(self, component: Json, field: str, index: int, count: int) -> Path | None:
        """Return the path of a result in the object, unless the expression computed it."""
        if not (expression := value_at(component, tuple(field.split(".")))):
            return None
        places = self.answers[_locating(expression)].values
        if len(places) != count or not isinstance(places[index], list):
            return None
        path = tuple(places[index])
        if not all(isinstance(step, str) or (type(step) is int and step >= 0) for step in path):
            return None
        value = self._value(component, field, index, count)
        return path if value_at(self.obj, path) == value else None

    def _component(self, component: Json) -> Component:
        name, kind = component["name"], value_at(component, ("kind", "kind")) or ""
        if "instanceIdPath" in component:
            own = Component(name, kind, children=tuple(self._instances(component, kind)))
        else:
            own = self._instance(component, kind, "", 0, 1)
        # Their counts are totals, so they stand once beside the instances, not under each.
        owned = [child for child in self.definition.children if child["ownerRef"] == name]
        return own._replace(children=(*own.children, *map(self._component, owned)))

    def _instances(self, component: Json, kind: str) -> Iterator[Component]:
        ids = self._results(component, "instanceIdPath")
        where = f"instanceIdPath of {show(component['name'])}"
        for index, key in enumerate(ids):
            if not key or not isinstance(key, str):
                self._refuse(f"{where} gives {_short(key)}, which is no name")
            if key in ids[:index]:
                self._refuse(f"{where} gives {show(key)} twice")
            yield self._instance(component, kind, key, index, len(ids))

    def _instance(self, component: Json, kind: str, key: str, index: int, count: int) -> Component:
        name, scale = key or component["name"], self._scale(component, index, count)
        if not component.get("specDefinition", {}).keys() - {"metadataPath"}:
            return Component(name, kind, scale=scale if "scaleDefinition" in component else None)
        unique = f"{component['name']}/{key}" if key else name
        if unique in self._names:
            self._refuse(f"two sets of pods are called {show(unique)}")
        self._names.add(unique)
        self._note_selector(component, unique, key)
        metadata, spec, metadata_at, spec_at = self._template(component, index, count)
        readable = bool(value_at(spec, ("containers",)))
        template = pod_template(metadata, spec if isinstance(spec, dict) else None)
        if not readable:
            template["spec"], spec_at = template["spec"] | {"containers": []}, None
        now, least, most = scale
        part = Part(unique, now, least, template, spec_at, metadata_at, most, readable)
        return Component(name, kind, part)

    def _note_selector(self, component: Json, name: str, key: str) -> None:
        selector, tests = component.get("podSelector", {}), []
        if by_type := selector.get("componentTypeSelector"):
            tests.append((by_type["keyPath"], by_type.get("value")))
        if key:
            tests.append((selector["componentInstanceSelector"]["idPath"], key))
        if tests:
            self.selectors[name] = tests

    def _scale(self, component: Json, index: int, count: int) -> Scale:
        numbers = []
        for field in ("replicasPath", "minReplicasPath", "maxReplicasPath"):
            value = self._value(component, f"scaleDefinition.{field}", index, count)
            whole = type(value) in (int, float) and 0 <= value <= INT32_MAX and value == int(value)
            if value is not None and not whole:
                where = f"{field} of {show(component['name'])}"
                self._refuse(f"{where} gives {_short(value)}, which is no count")
            numbers.append(None if value is None else int(value))
        return Scale.of(*numbers)

    def _template(
        self, component: Json, index: int, count: int
    ) -> tuple[Any, Any, Path | None, Path | None]:
        """Return the pods' metadata and spec, and the paths of both."""

        def read(field: str) -> tuple[Any, Path | None]:
            where = (component, f"specDefinition.{field}", index, count)
            return self._value(*where), self._place(*where)

        if "podTemplateSpecPath" in component["specDefinition"]:
            template, at = read("podTemplateSpecPath")
            metadata, spec = (value_at(template, (key,)) for key in ("metadata", "spec"))
            if at is None or not isinstance(template, dict):
                return metadata, spec, None, None
            return metadata, spec, (*at, "metadata"), (*at, "spec")
        if "podSpecPath" in component["specDefinition"]:
            (spec, spec_at), (metadata, metadata_at) = read("podSpecPath"), read("metadataPath")
            return metadata, spec, metadata_at if spec else None, spec_at
        labels, labels_at = read("fragmentedPodSpecDefinition.labelsPath")
        notes, notes_at = read("fragmentedPodSpecDefinition.annotationsPath")
        holder = labels_at[:-1] if labels_at else ()
        side_by_side = (labels_at, notes_at) == ((*holder, "labels"), (*holder, "annotations"))
        # Marks must not bring a component into being that the object leaves out.
        markable = side_by_side and value_at(self.obj, holder) is not None
        spec = self._assembled(component, index, count)
        return _present(labels=labels, annotations=notes), spec, holder if markable else None, None

    def _assembled(self, component: Json, index: int, count: int) -> Json:
        def read(name: str) -> Any:
            return self._value(component, f"{_FRAGMENTS}.{name}Path", index, count)

        listed, single = read("containers") or [], read("container")
        containers = [*(listed if isinstance(listed, list) else [listed]), *filter(None, [single])]
        # The fragment may be these containers' own resources, which must not count twice.
        if (resources := read("resources")) and not any(
            value_at(container, ("resources",)) for container in containers
        ):
            containers.append(_present(image=read("image"), resources=resources))
        return _present(
            containers=containers,
            schedulerName=read("schedulerName"),
            priorityClassName=read("priorityClassName"),
            resourceClaims=read("resourceClaims"),
            affinity=_present(nodeAffinity=read("nodeAffinity"), podAffinity=read("podAffinity")),
        )


def _short(value: object) -> str:
    return show(value) if isinstance(value, str) else statuses.as_text(value)[:50]
