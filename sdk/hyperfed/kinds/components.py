"""Helpers with which an adapter builds its tree of components from a manifest."""

from collections.abc import Iterable, Iterator

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import Component, Part, Path, Scale, part_at, value_at
from hyperfed.registry import kind_of

ONE = Scale.of(1)


def items_at(obj: Json, *path: str | int) -> Iterator[tuple[Path, Json]]:
    """Yield the path and the value of each item of the list at `path`."""
    for position, item in enumerate(value_at(obj, path) or ()):
        yield (*path, position), item


def part_in(obj: Json, name: str, scale: Scale, *template_at: str | int) -> Part:
    """Return the part whose pod template is at the given path."""
    return part_at(obj, name, scale, (*template_at, "spec"), (*template_at, "metadata"))


def pods(part: Part) -> Component:
    """Return the component for pods that have no other object above them."""
    return Component(part.name, "Pod", part)


def root(obj: Json, children: Iterable[Component] = (), part: Part | None = None) -> Component:
    """Return the component for the object itself."""
    kind = kind_of(obj)
    return Component(kind.key, kind.name, part, tuple(children))
