"""The order in which waiting work is considered."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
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


def by_queue(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Within a queue: priority, then age."""
    queues = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.order):
        queues[entry.queue].append(entry)
    return queues


def turns(
    entries: Iterable[Entry],
    quota: Quota,
    total_capacity: Callable[[], Mapping[str, int]],
    starved: Callable[[Entry], bool],
) -> Iterator[Entry]:
    queues = {name: iter(own) for name, own in by_queue(entries).items()}
    return merged(queues, quota, total_capacity, starved)


def merged(
    queues: Mapping[str, Iterator[Entry]],
    quota: Quota,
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
            rank, share = -quota.queues.get(name, Queue()).priority, quota.share(name, fleet)
            heapq.heappush(heap, (rank, not starved(head), share, head.order, head))

    for name in queues:
        line_up(name)
    while heap:
        yield (entry := heapq.heappop(heap)[-1])
        line_up(entry.queue)
