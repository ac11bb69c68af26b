"""Gives each pod set of a Workload its flavors, as Kueue's flavor assigner does.

It looks at quota and at the flavors' own labels and taints, and never at real nodes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.pods import NodeRules, Taint, pod_requests, read_tolerations, untolerated
from hyperfed.quantity import format_quantity
from hyperfed_sandbox.standin.kueue.quota import Node, Usage

_TOPOLOGY_REQUEST = "kueue.x-k8s.io/podset-"


class Mode(IntEnum):
    NO_FIT = 0
    PREEMPT = 1
    """It is within the ClusterQueue's nominal quota, so evicting others could make room."""
    FIT = 2


@dataclass
class Assignment:
    mode: Mode = Mode.FIT
    usage: Usage = field(default_factory=Usage)
    pod_sets: list[Json] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class FlavorAssigner:
    queue: Json
    node: Node
    flavors: Mapping[str, Json]

    def assign(self, pod_sets: list[Json]) -> Assignment:
        result = Assignment()
        for pod_set in pod_sets:
            self._assign(pod_set, result)
            if result.mode is Mode.NO_FIT:
                break
        return result

    def _assign(self, pod_set: Json, result: Assignment) -> None:
        groups, count = self.queue["spec"].get("resourceGroups") or (), pod_set["count"]
        covered = {name for group in groups for name in group["coveredResources"]}
        asked = {r: n * count for r, n in pod_requests(pod_set["template"]["spec"]).items()}
        asked = {r: n for r, n in asked.items() if r in covered or (n and r != "pods")}
        reasons = [f"resource {r} unavailable in ClusterQueue" for r in asked if r not in covered]
        result.mode = Mode.NO_FIT if reasons else result.mode
        chosen: dict[str, str] = {}
        for group in () if reasons else groups:
            if own := {r: n for r, n in asked.items() if r in group["coveredResources"]}:
                mode, name, why = self._in_group(group, pod_set, own, result.usage)
                result.mode, chosen = min(result.mode, mode), chosen | dict.fromkeys(own, name)
                reasons += why
        if reasons:
            text = ", ".join(sorted(reasons))
            result.messages.append(f"couldn't assign flavors to pod set {pod_set['name']}: {text}")
        result.usage.update({(name, r): asked[r] for r, name in chosen.items()})
        usage = {r: format_quantity(asked[r], r) for r in chosen}
        result.pod_sets.append(
            {"name": pod_set["name"], "count": count, "flavors": chosen, "resourceUsage": usage}
        )

    def _in_group(
        self, group: Json, pod_set: Json, asked: Mapping[str, int], earlier: Usage
    ) -> tuple[Mode, str, list[str]]:
        best, reasons = (Mode.NO_FIT, ""), []
        for name in (flavor["name"] for flavor in group["flavors"]):
            spec = self.flavors[name].get("spec") or {}
            if bool(spec.get("topologyName")) != self._wants_topology(pod_set):
                only = "is only for pods that ask for a" if spec.get("topologyName") else "has no"
                reasons.append(f"flavor {name} {only} topology")
                continue
            if mismatch := _mismatch(name, spec, pod_set):
                reasons.append(mismatch)
                continue
            found = [self._quota(name, r, n + earlier[name, r]) for r, n in asked.items()]
            if (mode := min(mode for mode, _ in found)) is Mode.FIT:
                return mode, name, []
            reasons += [why for _, why in found if why]
            best = (mode, name) if mode > best[0] else best
        return *best, reasons

    def _wants_topology(self, pod_set: Json) -> bool:
        """Where every flavor of the ClusterQueue has a topology, pods needn't ask for one."""
        notes = (pod_set["template"].get("metadata") or {}).get("annotations") or ()
        groups = self.queue["spec"]["resourceGroups"]
        specs = (self.flavors[f["name"]].get("spec") or {} for g in groups for f in g["flavors"])
        asks = any(key.startswith(_TOPOLOGY_REQUEST) for key in notes)
        return asks or all(spec.get("topologyName") for spec in specs)

    def _quota(self, flavor: str, resource: str, wanted: int) -> tuple[Mode, str]:
        key, subject = (flavor, resource), f"quota for {resource} in flavor {flavor}"
        if wanted > (most := self.node.available(key, if_idle=True)):
            asked, limit = (format_quantity(n, resource) for n in (wanted, most))
            return Mode.NO_FIT, f"insufficient {subject}, request > maximum ({asked} > {limit})"
        if (short := wanted - max(self.node.available(key), 0)) <= 0:
            return Mode.FIT, ""
        mode = Mode.PREEMPT if wanted <= self.node.quota(key) else Mode.NO_FIT
        return (
            mode,
            f"insufficient unused {subject}, {format_quantity(short, resource)} more needed",
        )


def _mismatch(name: str, flavor: Json, pod_set: Json) -> str:
    rules, labels = NodeRules.of(pod_set["template"]["spec"]), flavor.get("nodeLabels") or {}
    taints = [
        Taint(t["key"], t.get("value", ""), t["effect"]) for t in flavor.get("nodeTaints", ())
    ]
    tolerations = rules.tolerations + read_tolerations(flavor.get("tolerations"))
    if taint := untolerated(taints, tolerations):
        return f"untolerated taint {taint} in flavor {name}"

    def agrees(selector: selectors.Selector) -> bool:
        return all(item.matches(labels) for item in selector if item.key in labels)

    if agrees(rules.selector) and (not rules.terms or any(agrees(t.labels) for t in rules.terms)):
        return ""
    return f"flavor {name} doesn't match node affinity"
