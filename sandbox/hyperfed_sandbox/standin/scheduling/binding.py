"""Binds a pod to a node or marks it unschedulable. Every simulated scheduler uses this."""

from collections.abc import Iterable

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import condition, status_of, timestamp
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.scheduling.nodes import Node, NodeSnapshot
from hyperfed_sandbox.standin.scheduling.pod_info import PodInfo

Verdicts = list[tuple[PodInfo, str]]


class Binder:
    """One scheduling cycle. The schedulers share it, so that two never assign the same capacity."""

    def __init__(self, nodes: NodeSnapshot, now: float) -> None:
        self.nodes = nodes
        self.now = now
        self.plan = Plan()
        self.writes: list[Write] = []

    def allocate_alone(self, info: PodInfo) -> None:
        chosen, refused = self.reserve([info])
        self.bind(chosen)
        for _, why in refused:
            self.mark_unschedulable(info, why)

    def reserve(self, pods: Iterable[PodInfo]) -> tuple[Verdicts, Verdicts]:
        """Reserve nodes. Returns the pods that got one, and the others with their reasons."""
        chosen, refused = [], []
        for info in pods:
            found = self.nodes.choose(info)
            if isinstance(found, Node):
                self.nodes.take(info, found.name)
                chosen.append((info, found.name))
            else:
                refused.append((info, self.nodes.explain(found, volcano=info.ours)))
        return chosen, refused

    def bind(self, chosen: Verdicts) -> int:
        """Return how many pods it acts on. Some may be with the real kube-scheduler already."""
        before = len(self.writes)
        for info, node in chosen:
            if not info.handed_over:
                body = {"name": node, "annotations": self.nodes.annotations_for(info, node)}
                self.writes.append(Write("bind", "Pod", info.pod, body))
            elif info.gated:
                lifted = {"spec": {"schedulingGates": None}}
                self.writes.append(Write("patch", "Pod", info.pod, lifted))
        return len(self.writes) - before

    def mark_unschedulable(self, info: PodInfo, why: str) -> None:
        if info.handed_over and not info.gated:
            return
        new = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}
        status = status_of(info.pod) | {"conditions": self.with_condition(info.pod, new)}
        if status != status_of(info.pod):
            self.writes.append(Write("status", "Pod", info.pod | {"status": status}))
            self.plan.notices.append(Notice("Pod", info.pod, "FailedScheduling", why, True))

    def with_condition(self, obj: Json, new: Json, *, renew: bool = False) -> list[Json]:
        conditions: list[Json] = status_of(obj).get("conditions") or []
        if not renew and condition(obj, new["type"]).items() >= new.items():
            return conditions
        others = [c for c in conditions if c["type"] != new["type"]]
        return [*others, new | {"lastTransitionTime": timestamp(self.now)}]
