"""Reads what a pod asks of a node: its resource requests, selectors and tolerations."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT, parse_quantity
from hyperfed.selectors import Selector

CONDITION_TAINTS = "node.kubernetes.io/"
"""Begins the keys of the taints that Kubernetes sets for as long as a node has some trouble."""

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MOST_PREFERENCES = 32
"""Placement goes by this many terms of a preferred node affinity, the heaviest first."""


def amounts(quantities: Mapping[str, str | int | float] | None) -> dict[str, int]:
    return {name: parse_quantity(value) for name, value in (quantities or {}).items()}


def _container_requests(container: Json) -> Counter[str]:
    resources = container.get("resources") or {}
    return Counter(amounts(resources.get("limits")) | amounts(resources.get("requests")))


def pod_requests(spec: Json) -> dict[str, int]:
    """Return a pod's requests as the scheduler counts them, in thousandths, with `pods`."""
    containers: Sequence[Json] = spec.get("containers") or ()
    if len(containers) == 1 and spec.keys().isdisjoint(("initContainers", "resources", "overhead")):
        own = _container_requests(containers[0])
        own["pods"] += UNIT
        return {name: amount for name, amount in own.items() if amount > 0}
    sidecars: Counter[str] = Counter()
    startup: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars += _container_requests(container)
        else:
            startup |= sidecars + _container_requests(container)
    total = sum(map(_container_requests, containers), sidecars) | startup
    pod_level = spec.get("resources") or {}
    # A pod's own limit stands in only where no container asks; its own request always wins.
    total = Counter(amounts(pod_level.get("limits")) | total | amounts(pod_level.get("requests")))
    return dict(total + Counter(amounts(spec.get("overhead"))) + Counter(pods=UNIT))


class Taint(NamedTuple):
    key: str
    value: str = ""
    effect: str = "NoSchedule"

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(NamedTuple):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


def read_tolerations(items: Iterable[Json] | None) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(**{field: item[field] for field in Toleration._fields if item.get(field)})
        for item in items or ()
    )


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    """Return the first taint that keeps new pods away, if there is one."""
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(t.tolerates(taint) for t in tolerations):
            return taint
    return None


class NodeTerm(NamedTuple):
    labels: Selector
    fields: Selector = ()

    @classmethod
    def of(cls, term: Json) -> "NodeTerm":
        return cls(
            selectors.from_expressions(term.get("matchExpressions")),
            selectors.from_expressions(term.get("matchFields")),
        )

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        # Kubernetes lets an empty term match nothing.
        return (
            bool(self.labels or self.fields)
            and selectors.matches(self.labels, labels)
            and selectors.matches(self.fields, {"metadata.name": name})
        )


Preferences = tuple[tuple[int, NodeTerm], ...]
"""The terms of a preferred node affinity, each after its weight."""


def preferences(spec: Json) -> Preferences:
    """Return a pod's preferred node affinity, the heaviest term first."""
    items = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(PREFERRED) or ()
    terms = ((item.get("weight", 0), NodeTerm.of(item.get("preference") or {})) for item in items)
    return tuple(sorted(terms, reverse=True))


@dataclass(frozen=True, slots=True)
class NodeRules:
    """Which nodes a pod may use: all of `selector`, and one of `terms` if there are any."""

    selector: Selector = ()
    terms: tuple[NodeTerm, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    preferred: Preferences = ()
    gpu_types: tuple[str, ...] = ()
    """What its job accepts, until a type is chosen. The hub checks this, and `selects` doesn't."""
    gpu_type: str = ""
    """The type that was chosen."""

    @classmethod
    def of(cls, spec: Json) -> "NodeRules":
        required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED) or {}
        terms = tuple(map(NodeTerm.of, required.get("nodeSelectorTerms") or ()))
        if name := spec.get("nodeName"):
            pinned = selectors.from_labels({"metadata.name": name})
            terms = tuple(NodeTerm(t.labels, t.fields + pinned) for t in terms or [NodeTerm(())])
        selector = selectors.from_labels(spec.get("nodeSelector"))
        tolerations = read_tolerations(spec.get("tolerations"))
        return cls(selector, terms, tolerations, preferences(spec)[:MOST_PREFERENCES])

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return selectors.matches(self.selector, labels) and (
            not self.terms or any(term.matches(name, labels) for term in self.terms)
        )
