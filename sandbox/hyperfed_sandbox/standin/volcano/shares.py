"""Computes each queue's share of the cluster, as Volcano's `proportion` plugin does."""

from collections import Counter
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.volcano.queues import share_of


class Shares:
    def __init__(
        self, total: Counter[str], queues: Mapping[str, Json], asked: Mapping[str, Counter[str]]
    ) -> None:
        """`asked` is what the bound and the pending pods of each queue request."""
        self._total, self._queues = total, queues
        self._asked = {name: amounts for name, amounts in asked.items() if name in queues}
        self._guarantees = {name: Counter(share_of(q, "guarantee")) for name, q in queues.items()}
        self._unreserved = total - sum(self._guarantees.values(), Counter[str]())
        self._deserved: dict[str, dict[str, float]] = {}

    def limit(self, queue: str, resource: str) -> int:
        """Its capability, and no more than the others' guarantees leave, used or not."""
        available = self._unreserved[resource] + self._guarantees[queue][resource]
        capability = share_of(self._queues[queue], "capability").get(resource)
        unlimited = capability is None or (not capability and resource in ("cpu", "memory"))
        return available if unlimited else min(available, capability or 0)

    def deserved(self, queue: str, resource: str) -> float:
        if resource not in self._deserved:
            self._deserved[resource] = self._divide(resource)
        return self._deserved[resource][queue]

    def _divide(self, resource: str) -> dict[str, float]:
        """By weight. What a queue doesn't ask for goes to the others, unless it is guaranteed."""
        floors = {name: self._guarantees[name][resource] for name in self._asked}
        ceilings = {
            name: max(min(asked[resource], self.limit(name, resource)), floors[name])
            for name, asked in self._asked.items()
        }
        if sum(ceilings.values()) <= self._total[resource]:
            return dict(ceilings)
        weights = {
            name: (self._queues[name].get("spec") or {}).get("weight") or 1 for name in floors
        }

        def shares(level: float) -> dict[str, float]:
            return {n: min(max(level * weights[n], floors[n]), ceilings[n]) for n in floors}

        low, high = 0.0, float(self._total[resource])
        for _ in range(64):
            middle = (low + high) / 2
            if sum(shares(middle).values()) <= self._total[resource]:
                low = middle
            else:
                high = middle
        return shares(high)
