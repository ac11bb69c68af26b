"""Remembers how each member's admission changes or refuses pods, as agents learn by dry runs.

A child is fitted with the pods that its cluster will really create. The changes go into the child's
template for that cluster, as overrides do, so capacity and quota follow from the stored record.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from hyperfed.admission import read_change
from hyperfed.kinds.samples import namespace_of
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group
from hyperfed_hub.model.reports import PodAdmission

Admissions = Mapping[str, PodAdmission]
"""By pod shape, which here is the namespace and digest of a sample pod."""

Outcomes = tuple[PodAdmission, ...]
"""One for each of some shapes, or none at all if the cluster leaves them all as they are."""

_UNCHANGED = PodAdmission()


class Learned:
    """Outcomes by cluster. It names no shape, so jobs treated alike share a feasible set."""

    __slots__ = ("_hash", "by_cluster")

    def __init__(self, by_cluster: Mapping[str, Outcomes]) -> None:
        self.by_cluster, self._hash = by_cluster, hash(frozenset(by_cluster.items()))

    def __bool__(self) -> bool:
        return bool(self.by_cluster)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Learned) and self.by_cluster == other.by_cluster)


NOTHING_LEARNED = Learned({})


def learned_from(known: Mapping[str, Admissions], shapes: tuple[str, ...]) -> Learned:
    """`known` is by cluster."""
    return Learned(
        {
            cluster: tuple(own.get(shape, _UNCHANGED) for shape in shapes)
            for cluster, own in known.items()
            if any(shape in own for shape in shapes)
        }
    )


class AdmissionIndex:
    """Finds the clusters that report a shape. In most namespaces none do, so no pod is hashed."""

    def __init__(self) -> None:
        self._clusters: dict[str, dict[str, set[str]]] = {}
        """Those that report a shape, by namespace and shape."""
        self.learned: dict[tuple[str, ...], Learned] = {}
        """A cache that lasts until the next change."""

    def covers(self, namespace: str) -> bool:
        return namespace in self._clusters

    def clusters(self, shapes: Iterable[str]) -> set[str]:
        each = (self._clusters.get(namespace_of(s), {}).get(s, ()) for s in shapes)
        return {cluster for clusters in each for cluster in clusters}

    def note(self, cluster: str, shape: str, *, reported: bool) -> None:
        self.learned.clear()
        shapes = self._clusters.setdefault(namespace := namespace_of(shape), {})
        clusters = shapes.setdefault(shape, set())
        (clusters.add if reported else clusters.discard)(cluster)
        if not clusters:
            del shapes[shape]
        if not shapes:
            del self._clusters[namespace]


def _changes(template: Template, known: Admissions) -> dict[str, str]:
    samples = template.samples if known else ()
    return {s.task: change for s in samples if (change := known.get(s.shape, _UNCHANGED).change)}


def admitted(template: Template, known: Admissions) -> Template:
    return template.with_admission(_changes(template, known))


def admitted_group(group: Group, known: Admissions) -> Group:
    changes = _changes(group.template, known)
    return group if changes == group.template.admission else _with(group, tuple(changes.items()))


@lru_cache(maxsize=1024)
def _with(group: Group, changes: tuple[tuple[str, str], ...]) -> Group:
    return replace(group, template=group.template.with_admission(dict(changes)), _variants={})


def refusal_of(template: Template, known: Admissions) -> str:
    """Why the cluster's admission refuses the template's pods. Empty if it doesn't."""
    wanted = {pod_set.name for pod_set in template.pod_sets() if pod_set.pods} if known else ()
    for sample in template.samples if wanted else ():
        if sample.task in wanted and (words := known.get(sample.shape, _UNCHANGED).refusal):
            return f"refuses the pods of task {sample.task}: {words}"
    return ""


def additions(template: Template) -> str:
    """What the template's cluster adds to its pods, in words."""
    tasks = [pod_set.name for pod_set in template.pod_sets() if pod_set.name in template.admission]
    parts = (f"{read_change(template.admission[t])} to each pod of task {t}" for t in tasks[:3])
    return ", and ".join(parts)
