"""What each queue uses, against what it may."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hyperfed.kinds.podsets import DEVICE_CLAIMS
from hyperfed.quantity import accelerators_among, format_quantity
from hyperfed_hub.model.usage import Usage
from hyperfed_hub.policy.catalog import Queue

DEFAULT_QUEUE = "default"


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
    """A child is charged from its placement on, for the pods that it has or is about to have."""

    def __init__(self, queues: Mapping[str, Queue], used: Usage | None = None) -> None:
        self.queues = queues
        self.used: Usage = defaultdict(Counter)
        """By the name that the work gives, so that it follows when a Queue comes or goes."""
        self.charge(used or defaultdict(Counter))

    def charge(self, amounts: Usage) -> None:
        for queue, resources in amounts.items():
            self.used[queue].update(resources)

    def refund(self, amounts: Usage) -> None:
        for queue, resources in amounts.items():
            self.used[queue] -= resources
            if not self.used[queue]:
                del self.used[queue]

    def payer(self, name: str) -> str:
        """The queue that work of this name counts in. Or a made-up name would escape all quota."""
        return name if name in self.queues else DEFAULT_QUEUE

    def part_of(self, amounts: Usage, queue: str) -> Counter[str]:
        """What `queue` pays of them."""
        total: Counter[str] = Counter()
        for name in amounts if queue == DEFAULT_QUEUE else [queue]:
            if self.payer(name) == queue:
                total.update(amounts.get(name, ()))
        if claims := total[DEVICE_CLAIMS]:
            limited = accelerators_among(self.queues.get(queue, Queue()).capability)
            total.update(dict.fromkeys(limited, claims))
        return total

    def use_of(self, queue: str) -> Counter[str]:
        return self.part_of(self.used, queue)

    def shortfall(self, wanted: Usage) -> Shortfall | None:
        """One that waiting can't mend comes first."""
        found = None
        for name in dict.fromkeys(map(self.payer, wanted)):
            if not (capability := self.queues.get(name, Queue()).capability):
                continue
            amounts, use = self.part_of(wanted, name), self.use_of(name)
            for resource, allowed in capability.items():
                used = use[resource]
                if amounts[resource] > 0 and used + amounts[resource] > allowed:
                    shortfall = Shortfall(name, resource, amounts[resource], used, allowed)
                    if shortfall.never:
                        return shortfall
                    found = found or shortfall
        return found

    def share(self, queue: str, fleet: Mapping[str, int]) -> float:
        """Its largest part of any resource of the fleet, over its weight."""
        used = self.use_of(queue)
        dominant = max((n / fleet[r] for r, n in used.items() if fleet.get(r)), default=0.0)
        return dominant / self.queues.get(queue, Queue()).weight
