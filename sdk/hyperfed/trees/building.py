"""Builds the tree of one workload, by its kind's adapter or by a Karta definition."""

from typing import TYPE_CHECKING

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.kinds import reading
from hyperfed.kinds.defined import statuses
from hyperfed.kinds.parts import Component, Part, Scale
from hyperfed.pods import pod_requests
from hyperfed.registry import kind_of
from hyperfed.trees.extraction import Extraction
from hyperfed.trees.node import Node, Totals

if TYPE_CHECKING:
    from hyperfed.trees.definition import Definition

_MALFORMED = (ValueError, TypeError, AttributeError)


def build_tree(obj: Json, definition: "Definition | None" = None) -> Node:
    """Return the tree, by `definition` if given. Otherwise `obj` must be checked; no jq runs."""
    if definition and not definition.describes(obj):
        kind = f"{definition.kind.name} of {definition.api_version}"
        raise InvalidError(f"the definition describes {kind}, which this object is not")
    node = _node(Extraction(obj, definition).root if definition else reading.root_of(obj))
    metadata = obj.get("metadata") or {}
    node.name = metadata.get("name") or metadata.get("generateName", "")
    node.namespace = metadata.get("namespace", "")
    node.note = "" if definition else kind_of(obj).adapter.caveat(obj)
    node.status = _status(obj, definition) if obj.get("status") else ()
    return node


def _status(obj: Json, definition: "Definition | None") -> tuple[str, ...]:
    if definition:
        return statuses.statuses_by(definition.root["statusDefinition"], obj)
    try:
        return () if kind_of(obj).defined else (statuses.word_for(reading.phase_of(obj)),)
    except _MALFORMED:
        return (statuses.UNDEFINED,)


def _requests(part: Part) -> dict[str, int] | None:
    try:
        each = pod_requests(part.template["spec"]) if part.readable else None
    except _MALFORMED:
        return None
    return each and {name: amount for name, amount in each.items() if name != "pods"}


def _node(component: Component) -> Node:
    children, part = [_node(child) for child in component.children], component.part
    own = [Totals.of(Scale(part.pods, part.minimum, part.maximum), _requests(part))] if part else []
    totals = Totals.sum([*own, *(child.totals for child in children)])
    name = part.name if part else ""
    return Node(component.name, component.kind, totals, children, part=name, scale=component.scale)
