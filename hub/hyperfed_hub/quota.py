"""What each queue uses, against what it may."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hyperfed.quantity import format_quantity
from hyperfed_hub.catalog import Queue
from hyperfed_hub.demand import Charges


class Shortfall(NamedTuple):
    queue: str
    resource: str
    wanted: int
    used: int
    allowed: int

    @property
    def never(self) -> bool:
        return self.wanted > self.allowed

    def __str__(self) -> str:
        wanted, used, allowed = (format_quantity(n, self.resource) for n in self[2:])
        return (
            f"needs {wanted} more {self.resource} from queue {self.queue}, "
            f"which uses {used} of its {allowed}"
        )


class Quota:
    """A child is charged from its placement until it ends."""

    def __init__(self, queues: Mapping[str, Queue], used: Charges | None = None) -> None:
        self.queues = queues
        self.used: Charges = defaultdict(Counter)
        self.charge(used or defaultdict(Counter))

    def charge(self, amounts: Charges) -> None:
        for queue, resources in amounts.items():
            self.used[queue].update(resources)

    def refund(self, amounts: Charges) -> None:
        for queue, resources in amounts.items():
            self.used[queue] -= resources
            if not self.used[queue]:
                del self.used[queue]

    def shortfall(self, wanted: Charges) -> Shortfall | None:
        """One that waiting can't mend comes first."""
        found = None
        for name, amounts in wanted.items():
            for resource, allowed in self.queues.get(name, Queue()).capability.items():
                used = self.used.get(name, Counter())[resource]
                if amounts[resource] > 0 and used + amounts[resource] > allowed:
                    shortfall = Shortfall(name, resource, amounts[resource], used, allowed)
                    if shortfall.never:
                        return shortfall
                    found = found or shortfall
        return found

    def share(self, queue: str, fleet: Mapping[str, int]) -> float:
        """Its largest part of any resource of the fleet, over its weight."""
        used = self.used.get(queue, Counter())
        dominant = max((n / fleet[r] for r, n in used.items() if fleet.get(r)), default=0.0)
        return dominant / self.queues.get(queue, Queue()).weight
