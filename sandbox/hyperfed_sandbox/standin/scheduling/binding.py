"""What every scheduler does with a pod: find it a node, or say why there is none."""

from collections.abc import Iterable

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import condition, status_of, timestamp
from hyperfed_sandbox.standin.plan import Notice, Plan, Write
from hyperfed_sandbox.standin.scheduling.nodes import Node, Room
from hyperfed_sandbox.standin.scheduling.pod_info import Claim

Verdicts = list[tuple[Claim, str]]


class Binder:
    """One pass. The schedulers share it, so that two never hand out the same room."""

    def __init__(self, room: Room, now: float) -> None:
        self.room = room
        self.now = now
        self.plan = Plan()
        self.writes: list[Write] = []

    def allocate_alone(self, claim: Claim) -> None:
        chosen, refused = self.reserve([claim])
        self.bind(chosen)
        for _, why in refused:
            self.hold(claim, why)

    def reserve(self, claims: Iterable[Claim]) -> tuple[Verdicts, Verdicts]:
        """The pods that got a node, which they now hold, and the others with their reasons."""
        chosen, refused = [], []
        for claim in claims:
            found = self.room.choose(claim)
            if isinstance(found, Node):
                self.room.take(claim, found.name)
                chosen.append((claim, found.name))
            else:
                refused.append((claim, self.room.explain(found, volcano=claim.ours)))
        return chosen, refused

    def bind(self, chosen: Verdicts) -> None:
        self.writes += [Write("bind", "Pod", claim.pod, {"name": node}) for claim, node in chosen]

    def hold(self, claim: Claim, why: str) -> None:
        new = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}
        status = status_of(claim.pod) | {"conditions": self.with_condition(claim.pod, new)}
        if status != status_of(claim.pod):
            self.writes.append(Write("status", "Pod", claim.pod | {"status": status}))
            self.plan.notices.append(Notice("Pod", claim.pod, "FailedScheduling", why, True))

    def with_condition(self, obj: Json, new: Json, *, renew: bool = False) -> list[Json]:
        conditions: list[Json] = status_of(obj).get("conditions") or []
        if not renew and condition(obj, new["type"]).items() >= new.items():
            return conditions
        others = [c for c in conditions if c["type"] != new["type"]]
        return [*others, new | {"lastTransitionTime": timestamp(self.now)}]
