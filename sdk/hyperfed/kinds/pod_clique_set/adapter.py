"""Reads Grove's PodCliqueSet."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.components import items_at, root
from hyperfed.kinds.parts import Component, Part, Path, Scale, part_at, value_at
from hyperfed.kinds.phases import State, running_if, status_of

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema


def _scale(spec: Json, field: str) -> Scale:
    bounds = spec.get(field) or {}
    return Scale.of(spec.get("replicas") or 1, bounds.get("minReplicas"), bounds.get("maxReplicas"))


def _cliques(obj: Json) -> Iterator[Component]:
    at, sets = ("spec", "template"), Scale.of(obj["spec"].get("replicas"))
    alone = {item["name"]: path for path, item in items_at(obj, *at, "cliques")}

    def clique(name: str, copies: Scale) -> Component:
        path = alone.pop(name)
        own = _scale(value_at(obj, (*path, "spec")), "autoScalingConfig")
        part = part_at(obj, name, copies.times(own), (*path, "spec", "podSpec"), path)
        return Component(name, "PodClique", part)

    groups = []
    for _, group in items_at(obj, *at, "podCliqueScalingGroups"):
        scale = sets.times(_scale(group, "scaleConfig"))
        cliques = tuple(clique(name, scale) for name in group["cliqueNames"] if name in alone)
        groups.append(Component(group["name"], "PodCliqueScalingGroup", None, cliques, scale))
    yield from [clique(name, sets) for name in list(alone)]
    yield from groups


class PodCliqueSetAdapter(KindAdapter):
    operator = "Grove"
    autoscalable = True

    def schema(self) -> "Schema":
        from hyperfed.kinds.pod_clique_set.validation import SCHEMA

        return SCHEMA

    def components(self, obj: Json) -> Component:
        return root(obj, _cliques(obj))

    def state(self, obj: Json) -> State:
        return running_if(status_of(obj).get("availableReplicas"))

    def pod_labels(self, name: str, part: Part) -> dict[str, str]:
        return {"app.kubernetes.io/part-of": name}

    def is_service(self, obj: Json) -> bool:
        return True

    def resizable_fields(self, spec: Json) -> Iterable[Path]:
        return [("replicas",)]

    def grows(self, spec: Json, part: Part) -> bool:
        # Any HorizontalPodAutoscaler can resize it through its scale subresource.
        return True

    def final_states(self, spec: Json) -> tuple[str, ...]:
        return ()

    def minimum(self, spec: Json, part: Part) -> int:
        # The minimum of one replica of the set, below which Grove itself gives the replica up.
        clique = value_at(spec, (part.spec_at or ())[1:-1])
        groups = value_at(spec, ("template", "podCliqueScalingGroups")) or ()
        copies = next(
            (g.get("minAvailable") for g in groups if part.name in g["cliqueNames"]), None
        )
        return min(
            (clique.get("minAvailable") or clique.get("replicas") or 1) * (copies or 1),
            part.minimum,
        )
