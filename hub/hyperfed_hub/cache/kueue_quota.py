"""Counts what a member's Kueue could still admit, by Kueue's rules for borrowing and lending."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from hyperfed.kinds.podsets import PodShape
from hyperfed.kueue.fixtures import CLUSTER_QUEUE
from hyperfed.quantity import format_quantity, is_extended
from hyperfed_hub.model.kueue import FlavorAssignment, Holder, KueueSetup
from hyperfed_hub.model.limits import UNLIMITED
from hyperfed_hub.model.reports import FlavorResource, QueueUsage

Charge = tuple[str, FlavorResource, int]
"""An amount that a ClusterQueue uses more. A negative one gives quota back."""


def charges(usage: QueueUsage, sign: int = 1) -> Iterator[Charge]:
    for queue, amounts in usage.items():
        yield from ((queue, resource, sign * amount) for resource, amount in amounts.items())


@dataclass(frozen=True, slots=True)
class KueueQuota:
    """A Kueue's limits and what is used of them. It never changes: a charge makes a new one."""

    setup: KueueSetup
    used: Mapping[tuple[Holder, FlavorResource], int] = field(default_factory=dict)
    """For a cohort: what those below it use beyond the quota that they keep to themselves."""
    ideal: bool = False
    """Queues that are stopped count as started again."""

    def charged(self, amounts: Iterable[Charge]) -> "KueueQuota":
        setup, used = self.setup, dict(self.used)
        for queue, resource, amount in amounts:
            holder: Holder | None = CLUSTER_QUEUE, queue
            added = amount
            while holder and added:
                before, kept = used.pop((holder, resource), 0), setup.kept(holder, resource)
                if after := before + added:
                    used[holder, resource] = after
                added = max(after - kept, 0) - max(before - kept, 0)
                holder = setup.parents.get(holder)
        return replace(self, used=used)

    def taking(self, assignment: FlavorAssignment, pods: int) -> "KueueQuota":
        return self.charged((assignment.cluster_queue, r, n * pods) for r, n in assignment.costs)

    def available(self, holder: Holder, resource: FlavorResource) -> int:
        """What it can use in addition, by borrowing too, without any preemption."""
        setup, used = self.setup, self.used.get((holder, resource), 0)
        quota, kept = setup.quota(holder, resource), setup.kept(holder, resource)
        if not (parent := setup.parents.get(holder)):
            return quota - used
        shared = self.available(parent, resource)
        if (borrowing := setup.limits_of(holder, resource).borrowing) is not None:
            shared = min(shared, quota - max(used, kept) + borrowing)
        return max(kept - used, 0) + shared

    def closed(self, shape: PodShape) -> str:
        """Why the pod's LocalQueue doesn't admit it, whatever is in use."""
        inactive = "" if self.ideal else self.setup.queue_of(shape).inactive
        return self.setup.obstacle(shape) or inactive

    def room(self, shape: PodShape) -> Iterator[tuple[FlavorAssignment, int]]:
        """Yield the flavors that such pods could get, each with how many it has the quota for."""
        if not self.ideal and self.setup.queue_of(shape).inactive:
            return
        for assignment in self.setup.assignments(shape):
            queue = CLUSTER_QUEUE, assignment.cluster_queue
            counts = (self.available(queue, r) // amount for r, amount in assignment.costs)
            yield assignment, max(min(counts, default=UNLIMITED), 0)

    def shortfall(self, assignment: FlavorAssignment, pods: int) -> str:
        """Say, with numbers, which quota so many pods lack. Empty if they lack none."""
        queue = CLUSTER_QUEUE, assignment.cluster_queue
        for resource, each in sorted(assignment.costs, key=lambda c: not is_extended(c[0][1])):
            if (available := max(self.available(queue, resource), 0)) < each * pods:
                flavor, name = resource
                amounts = each * pods, available, self.used.get((queue, resource), 0)
                wanted, left, used = (format_quantity(amount, name) for amount in amounts)
                own = format_quantity(self.setup.quota(queue, resource), name)
                cohort = self.setup.parents.get(queue)
                return (
                    f"needs {wanted} {name} of flavor {flavor} from ClusterQueue {queue[1]}, "
                    f"which uses {used} of its {own} and has {left} available"
                ) + (f" with cohort {cohort[1]}" if cohort else "")
        return ""
