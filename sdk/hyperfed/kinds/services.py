"""Finds the Services that select a child's pods, which travel with it.

An operator gives each pod labels of its own, such as its index, which no template shows. So a
selector's other labels decide, and one of an operator is taken to match unless it is known not to.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed.registry import SERVICE

Labels = Mapping[str, str]

_OPERATORS_LABEL = re.compile(
    r"((apps|batch|statefulset)\.kubernetes\.io"
    r"|([^/]*\.)?(volcano\.sh|kubeflow\.org|ray\.io|sigs\.k8s\.io|grove\.io))/"
)


def selector_of(service: Json) -> Labels:
    selector: Labels = service["spec"].get("selector") or {}
    return selector


def selects(selector: Labels, name: str, labels: Labels) -> bool:
    """Whether it selects any of a set of pods, which have these labels in the job of that name."""
    ours = False
    for key, value in selector.items():
        if key in labels or not _OPERATORS_LABEL.match(key):
            if labels.get(key) != value:
                return False
            ours = True
        else:
            ours |= f"{value}-".startswith(f"{name}-")
    return ours


def _stems(value: str) -> Iterator[str]:
    while value:
        yield value
        value = value.rpartition("-")[0]


def _keys(selector: Labels) -> tuple[list[str], list[str]]:
    """The values that a pod must have, and those of which it has one if there are no such."""
    exact = [value for key, value in selector.items() if not _OPERATORS_LABEL.match(key)]
    return exact, [stem for value in selector.values() for stem in _stems(value)]


class ServiceIndex:
    """Holds Services by the values in their selectors, so that no job is matched against all."""

    def __init__(self, services: Iterable[Json] = ()) -> None:
        self._selectors: dict[Ref, Labels] = {}
        self._by_value: dict[tuple[str, str], dict[Ref, None]] = {}
        for service in services:
            self.put(service)

    def __bool__(self) -> bool:
        return bool(self._selectors)

    def __copy__(self) -> "ServiceIndex":
        other = ServiceIndex()
        other._selectors = dict(self._selectors)
        other._by_value = {key: dict(refs) for key, refs in self._by_value.items()}
        return other

    def put(self, service: Json) -> None:
        namespace = service["metadata"]["namespace"]
        self.remove(ref := Ref(SERVICE.name, namespace, service["metadata"]["name"]))
        self._selectors[ref] = selector_of(service)
        exact, stems = _keys(self._selectors[ref])
        exact.sort(key=lambda value: len(self._by_value.get((namespace, value), ())))
        for value in exact[:1] or stems:
            self._by_value.setdefault((namespace, value), {})[ref] = None

    def remove(self, ref: Ref) -> None:
        for values in _keys(self._selectors.pop(ref, {})):
            for key in {(ref.namespace, value) for value in values} & self._by_value.keys():
                self._by_value[key].pop(ref, None)
                if not self._by_value[key]:
                    del self._by_value[key]

    def selecting(self, template: Template, name: str) -> tuple[Ref, ...]:
        """The Services that select a pod of the child of that name."""
        if not self._by_value:
            return ()
        found = {
            ref
            for labels in template.job.pod_labels(name)
            for value in {name, *labels.values()}
            for ref in self._by_value.get((template.namespace, value), ())
            if selects(self._selectors[ref], name, labels)
        }
        return tuple(sorted(found))
