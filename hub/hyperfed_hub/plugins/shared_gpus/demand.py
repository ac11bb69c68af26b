"""Reads what a child's pods ask of NVIDIA GPUs, as far as that decides their terms."""

from collections.abc import Iterator
from typing import NamedTuple

from hyperfed.kinds.podsets import PodShape
from hyperfed.kinds.template import Template
from hyperfed.pods import NodeRules, Toleration
from hyperfed.quantity import UNIT
from hyperfed.selectors import Requirement
from hyperfed.sharing import units
from hyperfed.sharing.cards import GPU, HAMI, Scheme
from hyperfed.sharing.requests import scheme_named

_ANY_TAINT = (Toleration(operator="Exists"),)
_GKE = (units.GKE_STRATEGY, units.GKE_CLIENTS, units.GKE_PARTITION)


class Demand(NamedTuple):
    resources: tuple[str, ...]
    """Those that a device plugin counts: `nvidia.com/gpu`, and slices that have names."""
    scheme: Scheme | None = None
    accepts_shared: bool = False
    """Its `nvidia.com/gpu` may be parts of GPUs."""
    several: bool = False
    """A pod asks for more than one unit of a resource."""
    rules: NodeRules = NodeRules()
    """The nodes that it selects, whatever their taints."""


WHOLE_GPUS = Demand((GPU,))
"""Most jobs have this one. It has no rules, so that the fleet is read once for all of them."""


def demands(template: Template) -> Iterator[tuple[str, Demand]]:
    for task, _, shape in template.pod_sets():
        if demand := _demand(shape, template.accepts_shared_gpus):
            yield task, demand


def _demand(shape: PodShape, accepts: bool) -> Demand | None:
    counts, scheme, rules = {}, None, shape.rules
    for name, amount in shape.requests:
        if name == GPU or units.is_slice(name):
            counts[name] = amount
        else:
            scheme = scheme or scheme_named(name)
    if scheme is HAMI:
        counts.pop(GPU, None)
    if not (counts or scheme):
        return None
    accepts = GPU in counts and (accepts or _selects_shared(rules))
    if not (accepts or scheme) and tuple(counts) == WHOLE_GPUS.resources:
        return WHOLE_GPUS
    selected = NodeRules(
        rules.selector, rules.terms, _ANY_TAINT, gpu_types=rules.gpu_types, gpu_type=rules.gpu_type
    )
    return Demand(tuple(counts), scheme, accepts, max(counts.values(), default=0) > UNIT, selected)


def _selects_shared(rules: NodeRules) -> bool:
    """Whether it names shared GPUs by their labels, which is how NVIDIA and GKE have users ask."""
    terms = rules.terms and all(any(map(_names_shared, term.labels)) for term in rules.terms)
    return bool(terms) or any(map(_names_shared, rules.selector))


def _names_shared(requirement: Requirement) -> bool:
    key, operator, values = requirement
    if key in _GKE:
        return operator in ("In", "Exists")
    if key == units.PRODUCT:
        return operator == "In" and all(map(units.is_sliced_product, values))
    return key == units.STRATEGY and operator == "In" and "none" not in values
