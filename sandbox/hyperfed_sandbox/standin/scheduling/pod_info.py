"""Extracts what the schedulers need from a pod, once for each change of the pod."""

from dataclasses import dataclass, field

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed.pods import PREFERRED, REQUIRED, NodeRules, NodeTerm, pod_requests
from hyperfed.selectors import Selector
from hyperfed.sharing.cards import HAMI, VGPU
from hyperfed_sandbox.standin.objects import (
    GROUP_NAME,
    TASK,
    annotations,
    deleting,
    ended,
    key_of,
    phase_of,
)
from hyperfed_sandbox.standin.scheduling import cards, handover


@dataclass(frozen=True, slots=True)
class AntiAffinityTerm:
    """A required anti-affinity: no matching pod on any node with the same value of `topology`."""

    topology: str
    selector: Selector
    namespaces: tuple[str, ...] | None

    def matches(self, other: "PodInfo") -> bool:
        visible = self.namespaces is None or other.namespace in self.namespaces
        return visible and selectors.matches(self.selector, other.labels)


@dataclass(frozen=True, slots=True)
class NodeConstraints:
    rules: NodeRules
    preferred: tuple[tuple[int, NodeTerm], ...]


@dataclass(frozen=True, slots=True)
class PodInfo:
    pod: Json = field(compare=False)
    namespace: str
    name: str
    labels: dict[str, str]
    group: str
    task: str
    node: str
    state: str
    """Volcano's word: Pending, Bound, Running, Releasing, Succeeded or Failed."""
    scheduler: str
    """Empty while a gate keeps the pod from any scheduler."""
    requests: dict[str, int]
    """Empty once the pod has ended."""
    constraints: NodeConstraints
    anti_affinity: tuple[AntiAffinityTerm, ...]
    handed_over: bool
    """The real kube-scheduler binds it, once `scheduler` has lifted its gate."""
    gated: bool
    wants: tuple[cards.Want, ...]
    """What it asks of shared cards, in the terms that its scheduler would read."""
    grants: cards.Grants

    @property
    def ours(self) -> bool:
        """Whether it is Volcano's."""
        return self.scheduler == "volcano"

    @classmethod
    def of(cls, pod: Json) -> "PodInfo":
        spec, (namespace, name) = pod["spec"], key_of(pod)
        affinity = spec.get("affinity") or {}
        node = spec.get("nodeName", "")
        state = "Bound" if node and phase_of(pod) == "Pending" else phase_of(pod)
        named = annotations(pod).get(handover.SCHEDULER)
        gates = {gate["name"] for gate in spec.get("schedulingGates") or ()}
        scheduler = "" if gates - {handover.GATE} else named or spec.get("schedulerName", "")
        scheme = VGPU if scheduler == VGPU.scheduler else HAMI
        return cls(
            pod=pod,
            namespace=namespace,
            name=name,
            labels=pod["metadata"].get("labels") or {},
            group=annotations(pod).get(GROUP_NAME, ""),
            task=annotations(pod).get(TASK, ""),
            node=node,
            state="Releasing" if deleting(pod) else state,
            scheduler=scheduler,
            requests={} if ended(pod) else pod_requests(spec),
            constraints=NodeConstraints(
                NodeRules.of(spec), _preferred(affinity.get("nodeAffinity") or {})
            ),
            anti_affinity=_anti_affinity(affinity.get("podAntiAffinity") or {}, namespace),
            handed_over=bool(named),
            gated=bool(gates),
            wants=() if node else tuple(cards.wants_of(spec, scheme)),
            grants=cards.grants_of(pod),
        )


def _preferred(affinity: Json) -> tuple[tuple[int, NodeTerm], ...]:
    return tuple(
        (
            term["weight"],
            NodeTerm(
                selectors.from_expressions(term["preference"].get("matchExpressions")),
                selectors.from_expressions(term["preference"].get("matchFields")),
            ),
        )
        for term in affinity.get(PREFERRED) or ()
    )


def _anti_affinity(affinity: Json, namespace: str) -> tuple[AntiAffinityTerm, ...]:
    return tuple(
        AntiAffinityTerm(
            term["topologyKey"],
            selectors.from_object(term["labelSelector"]),
            # Namespaces' labels aren't followed, so any selector of them counts as all.
            None if "namespaceSelector" in term else tuple(term.get("namespaces") or [namespace]),
        )
        for term in affinity.get(REQUIRED) or ()
        if "labelSelector" in term
    )
