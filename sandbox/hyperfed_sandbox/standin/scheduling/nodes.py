"""The nodes during one scheduling pass: which of them a pod may use, and which it gets."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.pods import Taint, amounts, untolerated
from hyperfed_sandbox.standin.objects import is_ready, status_of
from hyperfed_sandbox.standin.scheduling import scoring
from hyperfed_sandbox.standin.scheduling.pod_info import Claim, Wishes

_CORDON = Taint("node.kubernetes.io/unschedulable")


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

    def objection(self, wishes: Wishes) -> str:
        """Why a pod can't come here however empty the node is, in Kubernetes' words."""
        tolerations = wishes.rules.tolerations
        if not self.ready:
            return "node(s) were not ready"
        if self.cordoned and untolerated([_CORDON], tolerations):
            return "node(s) were unschedulable"
        if not wishes.rules.selects(self.name, self.labels):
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
    def of(cls, node: Node, wishes: Wishes) -> "_Candidate":
        weights = (w for w, term in wishes.preferred if term.matches(node.name, node.labels))
        soft = (taint for taint in node.taints if taint.effect == "PreferNoSchedule")
        tolerations = wishes.rules.tolerations
        shunned = sum(not any(t.tolerates(taint) for t in tolerations) for taint in soft)
        return cls(node, sum(weights), shunned)


class Room:
    """The nodes, and what is bound to them or about to be."""

    def __init__(self, nodes: Iterable[Node], claims: Iterable[Claim]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._used: dict[str, Counter[str]] = {name: Counter() for name in self._nodes}
        self._placed: dict[tuple[str, str], tuple[Claim, Node]] = {}
        self._averse: dict[tuple[str, str], tuple[Claim, Node]] = {}
        self._surveys: dict[Wishes, tuple[list[_Candidate], Counter[str]]] = {}
        for claim in claims:
            if claim.requests and claim.node in self._nodes:
                self.take(claim, claim.node)

    def capacity(self) -> Counter[str]:
        return sum((Counter(n.allocatable) for n in self._nodes.values() if n.ready), Counter())

    def used(self) -> Counter[str]:
        return sum((self._used[n.name] for n in self._nodes.values() if n.ready), Counter())

    def take(self, claim: Claim, node: str) -> None:
        self._used[node].update(claim.requests)
        self._placed[claim.namespace, claim.name] = claim, self._nodes[node]
        if claim.aversions:
            self._averse[claim.namespace, claim.name] = claim, self._nodes[node]

    def give_back(self, claim: Claim) -> None:
        _, node = self._placed.pop((claim.namespace, claim.name))
        self._averse.pop((claim.namespace, claim.name), None)
        self._used[node.name].subtract(claim.requests)

    def choose(self, claim: Claim) -> Node | Counter[str]:
        """The best node, or else the nodes' objections."""
        candidates, objections = self._survey(claim.wishes)
        objections = objections.copy()
        shunned = self._shunned(claim)
        enough = scoring.sample_size(len(self._nodes))
        # Each search goes on from about where the last one ended.
        start = len(self._placed) * enough % len(candidates) if len(candidates) > enough else 0
        fitting = []
        for candidate in candidates[start:] + candidates[:start]:
            if objection := self._shortage(claim, candidate.node, shunned):
                objections[objection] += 1
            else:
                fitting.append(candidate)
                if len(fitting) == enough:
                    break
        return self._best(claim, fitting) if fitting else objections

    def _best(self, claim: Claim, fitting: list[_Candidate]) -> Node:
        """Among equals Volcano draws lots, so the worst must be expected: the emptiest."""
        keenest = max(candidate.preference for candidate in fitting)
        most_taints = max(candidate.taints for candidate in fitting)

        def rank(candidate: _Candidate) -> tuple[float, int, str]:
            node, used = candidate.node, self._used[candidate.node.name]
            score = scoring.resource_score(
                claim.requests, used, node.allocatable, volcano=claim.ours
            )
            score += scoring.AFFINITY_WEIGHT * scoring.relative(candidate.preference, keenest)
            score -= scoring.TAINT_WEIGHT * scoring.relative(candidate.taints, most_taints)
            return -score, used["pods"], node.name

        return min(fitting, key=rank).node

    def explain(self, objections: Counter[str], *, volcano: bool = True) -> str:
        reasons = ", ".join(sorted(f"{count} {text}" for text, count in objections.items()))
        word = "unavailable" if volcano else "available"
        return f"0/{len(self._nodes)} nodes are {word}: {reasons or 'there are none'}."

    def _survey(self, wishes: Wishes) -> tuple[list[_Candidate], Counter[str]]:
        if wishes not in self._surveys:
            verdicts = [(node, node.objection(wishes)) for node in self._nodes.values()]
            self._surveys[wishes] = (
                [_Candidate.of(node, wishes) for node, objection in verdicts if not objection],
                Counter(objection for _, objection in verdicts if objection),
            )
        return self._surveys[wishes]

    def _shunned(self, claim: Claim) -> set[tuple[str, str]]:
        """The node labels that anti-affinity rules out, the pod's own or that of another."""
        pairs = [
            (aversion.topology, node)
            for aversion in claim.aversions
            for other, node in self._placed.values()
            if aversion.matches(other)
        ]
        pairs += [
            (aversion.topology, node)
            for other, node in self._averse.values()
            for aversion in other.aversions
            if aversion.matches(claim)
        ]
        return {(key, node.labels[key]) for key, node in pairs if key in node.labels}

    def _shortage(self, claim: Claim, node: Node, shunned: set[tuple[str, str]]) -> str:
        used = self._used[node.name]
        for name, amount in claim.requests.items():
            if used[name] + amount > node.allocatable.get(name, 0):
                return "node(s) pod number exceeded" if name == "pods" else f"Insufficient {name}"
        if shunned and not shunned.isdisjoint(node.labels.items()):
            return "node(s) didn't match pod anti-affinity rules"
        return ""
