"""The order in which waiting work is considered."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.placement.request import GangRequest
from hyperfed_hub.policy.catalog import Priority, Queue

Order = tuple[int, bool, float, str, bool]


@dataclass(eq=False, slots=True)
class Entry:
    request: GangRequest
    priority: Priority
    queue: str
    order: Order
    equivalence_key: object
    """Entries with the same one fail together. Quick to hash, unlike the demand's."""

    @classmethod
    def of(
        cls, request: GangRequest, priority: Priority, queue: str, equivalence_key: object
    ) -> "Entry":
        workload = request.workload
        # A gang that runs in part wastes what it holds until it is whole again.
        broken = request.essential and bool(request.placed)
        order = -priority.value, not broken, workload.created, workload.uid, request.growth
        return cls(request, priority, queue, order, equivalence_key)


def merged(
    queues: Mapping[str, Iterator[Entry]],
    quota: Callable[[], Quota],
    total_capacity: Callable[[], Mapping[str, int]],
    starved: Callable[[Entry], bool],
) -> Iterator[Entry]:
    """Queues go by priority, then by share. Shares are read anew after each entry's turn."""
    if len(queues) == 1:
        yield from next(iter(queues.values()))
        return
    fleet = total_capacity()
    heap: list[tuple[int, bool, float, Order, Entry]] = []

    def line_up(name: str) -> None:
        if head := next(queues[name], None):
            rank, share = -quota().queues.get(name, Queue()).priority, quota().share(name, fleet)
            heapq.heappush(heap, (rank, not starved(head), share, head.order, head))

    for name in queues:
        line_up(name)
    while heap:
        yield (entry := heapq.heappop(heap)[-1])
        line_up(entry.queue)
