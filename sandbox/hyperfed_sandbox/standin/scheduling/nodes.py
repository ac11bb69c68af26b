"""Tracks the nodes' usage during one scheduling cycle, and filters and picks nodes for a pod."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.pods import Taint, amounts, untolerated
from hyperfed.sharing.cards import HAMI, VGPU, Scheme
from hyperfed_sandbox.standin.objects import is_ready, status_of
from hyperfed_sandbox.standin.scheduling import cards, scoring
from hyperfed_sandbox.standin.scheduling.pod_info import NodeConstraints, PodInfo

_CORDON = Taint("node.kubernetes.io/unschedulable")
_ONLY_FOR_HAMI = (HAMI.memory, HAMI.percentage, HAMI.cores)
"""Its scheduler is configured not to look for these on nodes."""


class Node:
    def __init__(self, obj: Json) -> None:
        spec = obj.get("spec") or {}
        self.name: str = obj["metadata"]["name"]
        self.labels: dict[str, str] = obj["metadata"].get("labels") or {}
        self.ready = is_ready(obj)
        self.cordoned = bool(spec.get("unschedulable"))
        self.taints = [
            Taint(t["key"], t.get("value", ""), t["effect"]) for t in spec.get("taints") or ()
        ]
        self.allocatable = amounts(status_of(obj).get("allocatable"))
        self.cards = {scheme: cards.cards_of(obj, scheme) for scheme in (HAMI, VGPU)}

    def objection(self, constraints: NodeConstraints) -> str:
        """Why a pod can't come here however empty the node is, in Kubernetes' words."""
        tolerations = constraints.rules.tolerations
        if not self.ready:
            return "node(s) were not ready"
        if self.cordoned and untolerated([_CORDON], tolerations):
            return "node(s) were unschedulable"
        if not constraints.rules.selects(self.name, self.labels):
            return "node(s) didn't match Pod's node affinity/selector"
        if taint := untolerated(self.taints, tolerations):
            return f"node(s) had untolerated taint {{{taint.key}: {taint.value}}}"
        return ""


class _Candidate(NamedTuple):
    node: Node
    preference: int
    taints: int
    """Those with the effect PreferNoSchedule that the pod doesn't tolerate."""

    @classmethod
    def of(cls, node: Node, constraints: NodeConstraints) -> "_Candidate":
        weights = (w for w, term in constraints.preferred if term.matches(node.name, node.labels))
        soft = (taint for taint in node.taints if taint.effect == "PreferNoSchedule")
        tolerations = constraints.rules.tolerations
        excluded = sum(not any(t.tolerates(taint) for t in tolerations) for taint in soft)
        return cls(node, sum(weights), excluded)


class NodeSnapshot:
    """The nodes, and what is bound to them or about to be."""

    def __init__(self, nodes: Iterable[Node], pods: Iterable[PodInfo]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._used: dict[str, Counter[str]] = {name: Counter() for name in self._nodes}
        self._placed: dict[tuple[str, str], tuple[PodInfo, Node]] = {}
        self._with_anti_affinity: dict[tuple[str, str], tuple[PodInfo, Node]] = {}
        self._surveys: dict[NodeConstraints, tuple[list[_Candidate], Counter[str]]] = {}
        self._grants = defaultdict[str, dict[tuple[str, str], cards.Grants]](dict)
        self.has_hami = any(node.cards[HAMI] for node in self._nodes.values())
        for info in pods:
            if info.requests and info.node in self._nodes:
                self.take(info, info.node)

    def capacity(self) -> Counter[str]:
        return sum((Counter(n.allocatable) for n in self._nodes.values() if n.ready), Counter())

    def used(self) -> Counter[str]:
        return sum((self._used[n.name] for n in self._nodes.values() if n.ready), Counter())

    def scheme_for(self, info: PodInfo) -> Scheme | None:
        """Who picks the pod's cards. HAMi's webhook takes GPU pods from the default scheduler."""
        if not info.wants:
            return None
        if info.ours:
            return VGPU
        taken = (
            info.scheduler == "default-scheduler" and info.labels.get("hami.io/webhook") != "ignore"
        )
        return HAMI if self.has_hami and (taken or info.scheduler == HAMI.scheduler) else None

    def _allocate(self, info: PodInfo, node: Node, scheme: Scheme) -> cards.Grants | None:
        given = [g for pod in self._grants[node.name].values() for own in pod for g in own]
        return cards.allocate(scheme, node.cards[scheme], given, info.wants)

    def annotations_for(self, info: PodInfo, node: str) -> dict[str, str]:
        """What tells the node's device plugin which cards a reserved pod gets."""
        if not (scheme := self.scheme_for(info)):
            return {}
        return {scheme.pod_annotation: cards.encoded(self._grants[node][info.namespace, info.name])}

    def take(self, info: PodInfo, node: str) -> None:
        scheme = self.scheme_for(info)
        if grants := self._allocate(info, self._nodes[node], scheme) if scheme else info.grants:
            self._grants[node][info.namespace, info.name] = grants
        self._used[node].update(info.requests)
        self._placed[info.namespace, info.name] = info, self._nodes[node]
        if info.anti_affinity:
            self._with_anti_affinity[info.namespace, info.name] = info, self._nodes[node]

    def give_back(self, info: PodInfo) -> None:
        _, node = self._placed.pop((info.namespace, info.name))
        self._with_anti_affinity.pop((info.namespace, info.name), None)
        self._grants[node.name].pop((info.namespace, info.name), None)
        self._used[node.name].subtract(info.requests)

    def choose(self, info: PodInfo) -> Node | Counter[str]:
        """The best node, or else the nodes' objections."""
        candidates, objections = self._survey(info.constraints)
        objections = objections.copy()
        excluded = self._excluded(info)
        enough = scoring.sample_size(len(self._nodes))
        # Each search goes on from about where the last one ended.
        start = len(self._placed) * enough % len(candidates) if len(candidates) > enough else 0
        fitting = []
        for candidate in candidates[start:] + candidates[:start]:
            if objection := self._shortage(info, candidate.node, excluded):
                objections[objection] += 1
            else:
                fitting.append(candidate)
                if len(fitting) == enough:
                    break
        return self._best(info, fitting) if fitting else objections

    def _best(self, info: PodInfo, fitting: list[_Candidate]) -> Node:
        """Pick the best score. Volcano breaks ties at random, so assume the emptiest node."""
        keenest = max(candidate.preference for candidate in fitting)
        most_taints = max(candidate.taints for candidate in fitting)

        def rank(candidate: _Candidate) -> tuple[float, int, str]:
            node, used = candidate.node, self._used[candidate.node.name]
            score = scoring.resource_score(info.requests, used, node.allocatable, volcano=info.ours)
            score += scoring.AFFINITY_WEIGHT * scoring.relative(candidate.preference, keenest)
            score -= scoring.TAINT_WEIGHT * scoring.relative(candidate.taints, most_taints)
            return -score, used["pods"], node.name

        return min(fitting, key=rank).node

    def explain(self, objections: Counter[str], *, volcano: bool = True) -> str:
        reasons = ", ".join(sorted(f"{count} {text}" for text, count in objections.items()))
        word = "unavailable" if volcano else "available"
        return f"0/{len(self._nodes)} nodes are {word}: {reasons or 'there are none'}."

    def _survey(self, constraints: NodeConstraints) -> tuple[list[_Candidate], Counter[str]]:
        if constraints not in self._surveys:
            verdicts = [(node, node.objection(constraints)) for node in self._nodes.values()]
            self._surveys[constraints] = (
                [_Candidate.of(node, constraints) for node, objection in verdicts if not objection],
                Counter(objection for _, objection in verdicts if objection),
            )
        return self._surveys[constraints]

    def _excluded(self, info: PodInfo) -> set[tuple[str, str]]:
        """The node labels that anti-affinity rules out, the pod's own or that of another."""
        pairs = [
            (term.topology, node)
            for term in info.anti_affinity
            for other, node in self._placed.values()
            if term.matches(other)
        ]
        pairs += [
            (term.topology, node)
            for other, node in self._with_anti_affinity.values()
            for term in other.anti_affinity
            if term.matches(info)
        ]
        return {(key, node.labels[key]) for key, node in pairs if key in node.labels}

    def _shortage(self, info: PodInfo, node: Node, excluded: set[tuple[str, str]]) -> str:
        used, scheme = self._used[node.name], self.scheme_for(info)
        if scheme and not self._allocate(info, node, scheme):
            return "node(s) had too few GPUs with room for the pod"
        for name, amount in info.requests.items():
            if scheme is HAMI and name in _ONLY_FOR_HAMI:
                continue
            if used[name] + amount > node.allocatable.get(name, 0):
                return "node(s) pod number exceeded" if name == "pods" else f"Insufficient {name}"
        if excluded and not excluded.isdisjoint(node.labels.items()):
            return "node(s) didn't match pod anti-affinity rules"
        return ""
