"""Reads which of a job's pods must share a network domain.

Volcano's `networkTopology`, Kueue's annotations and a pod affinity all become a `Constraint`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.pods import REQUIRED
from hyperfed.selectors import Selector

KUEUE_PREFIX = "kueue.x-k8s.io/podset-"
REQUIRED_LEVEL = f"{KUEUE_PREFIX}required-topology"
PREFERRED_LEVEL = f"{KUEUE_PREFIX}preferred-topology"
UNCONSTRAINED = f"{KUEUE_PREFIX}unconstrained-topology"
SLICE_LEVEL = f"{KUEUE_PREFIX}slice-required-topology"
SLICE_SIZE = f"{KUEUE_PREFIX}slice-size"
SLICE_LAYERS = f"{KUEUE_PREFIX}slice-required-topology-constraints"
GROUP_NAME = f"{KUEUE_PREFIX}group-name"

MOST_AFFINITIES = 4
_PLAIN_TERM = frozenset({"labelSelector", "topologyKey"})


class Level(NamedTuple):
    """The widest domains that a constraint allows. With no field set, those of any tier."""

    tier: int | None = None
    tier_name: str = ""
    label: str = ""
    by_path: bool = True
    """If false, nodes with the same value of `label` are one domain, whatever their others."""


class PodIndex(NamedTuple):
    """Gives a pod's position in its pod set: the sum of each label times its factor."""

    factors: tuple[tuple[str, int], ...] = ()
    first: int = 0
    """That sum for the first pod."""

    def of(self, labels: Mapping[str, str]) -> int | None:
        numbers = [whole_number(labels.get(key)) for key, _ in self.factors]
        if not numbers or None in numbers:
            return None
        total = sum((n or 0) * factor for n, (_, factor) in zip(numbers, self.factors, strict=True))
        return max(total - self.first, 0)


NO_INDEX = PodIndex()


class Constraint(NamedTuple):
    """Keeps pods in one domain. Pod sets whose constraints have the same `key` share it."""

    level: Level
    hard: bool
    group: str
    size: int = 0
    """If set, it applies to each partition of this many pods, and not to all of them together."""
    pod_index: PodIndex = NO_INDEX

    @property
    def key(self) -> tuple[Level, bool, str, bool]:
        return self.level, self.hard, self.group, bool(self.size)


Constraints = tuple[Constraint, ...]


class PodTemplate(NamedTuple):
    """What the constraints of one pod set are read from."""

    name: str
    """Pod sets that are made from one template have the same."""
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    spec: Json
    pod_index: PodIndex = NO_INDEX
    replica_size: int = 0
    """Its pods in each replica of the job, if Kueue places each replica on its own."""


def whole_number(text: object) -> int | None:
    sound = isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 10
    return int(str(text)) if sound else None


def from_volcano(owner: Json, group: str, size: int = 0, index: PodIndex = NO_INDEX) -> Constraints:
    """Read the `networkTopology` of a job or of a partition policy, as Volcano does."""
    if (topology := owner.get("networkTopology")) is None:
        return ()
    if topology.get("mode") == "soft":
        return (Constraint(Level(), False, group, size, index),)
    level = Level(topology.get("highestTierAllowed"), topology.get("highestTierName") or "")
    return (Constraint(level, True, group, size, index),) if level != Level() else ()


def may_have_constraints(annotations: Mapping[str, str], spec: Json) -> bool:
    """A quick test that spares ordinary pods the cost of `from_pods`."""
    return any(key.startswith(KUEUE_PREFIX) for key in annotations) or bool(affinities(spec))


def from_pods(templates: Sequence[PodTemplate]) -> list[Constraints]:
    """Read Kueue's annotations and the pod affinities of each of a job's pod sets."""
    levels: dict[str, dict[tuple[Level, bool], None]] = {}
    for template in templates:
        levels.setdefault(_group_of(template), {}).update(dict.fromkeys(_kueue_levels(template)))
    # A pod set has one kind of partition. Beside slices, all replicas share one domain.
    sliced = {_group_of(template) for template in templates if _slices(template)}
    found = []
    for template, own in zip(templates, _to_own_pods(templates), strict=True):
        group = _group_of(template)
        size = 0 if group in sliced else template.replica_size
        index = template.pod_index if size else NO_INDEX
        together = (Constraint(level, hard, group, size, index) for level, hard in levels[group])
        found.append((*own, *together, *_slices(template)))
    return found


def _group_of(template: PodTemplate) -> str:
    name = template.annotations.get(GROUP_NAME)
    return f"group/{name}" if name else f"pods/{template.name}"


def _kueue_levels(template: PodTemplate) -> Iterator[tuple[Level, bool]]:
    for key, hard in ((REQUIRED_LEVEL, True), (PREFERRED_LEVEL, False)):
        if (label := template.annotations.get(key)) and isinstance(label, str):
            yield Level(label=label), hard


def _slices(template: PodTemplate) -> Constraints:
    label, size = template.annotations.get(SLICE_LEVEL), template.annotations.get(SLICE_SIZE)
    if not (label and isinstance(label, str) and (pods := whole_number(size))):
        return ()
    return (
        Constraint(Level(label=label), True, f"slices/{template.name}", pods, template.pod_index),
    )


def affinities(spec: Json) -> list[tuple[str, Selector]]:
    """Return the key and the selector of each required pod affinity that has nothing else."""
    terms = ((spec.get("affinity") or {}).get("podAffinity") or {}).get(REQUIRED) or ()
    return [
        (term["topologyKey"], selectors.from_object(term["labelSelector"] or {}))
        for term in terms
        if term.keys() == _PLAIN_TERM
    ]


def _to_own_pods(templates: Sequence[PodTemplate]) -> list[list[Constraint]]:
    """An affinity joins the pods that have it with the job's pods that it selects."""
    own = [affinities(template.spec) for template in templates]
    terms = list(dict.fromkeys(term for each in own for term in each))[:MOST_AFFINITIES]
    found: list[list[Constraint]] = [[] for _ in templates]
    for number, (label, selector) in enumerate(terms):
        selected = [selectors.matches(selector, template.labels) for template in templates]
        constraint = Constraint(Level(label=label, by_path=False), True, f"affinity/{number}")
        for position in range(len(templates)) if any(selected) else ():
            if selected[position] or (label, selector) in own[position]:
                found[position].append(constraint)
    return found
