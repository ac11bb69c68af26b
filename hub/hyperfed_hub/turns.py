"""The order in which waiting work is considered."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from hyperfed_hub.catalog import Priority, Queue
from hyperfed_hub.demand import Demand
from hyperfed_hub.quota import Quota


@dataclass(eq=False, slots=True)
class Entry:
    demand: Demand
    priority: Priority
    queue: str
    order: tuple[int, bool, float, str]
    likeness: object
    """Entries with the same one fail together. Quick to hash, unlike the demand's."""

    @classmethod
    def of(cls, demand: Demand, priority: Priority, likeness: object) -> "Entry":
        workload = demand.workload
        # A gang that runs in part wastes what it holds until it is whole again.
        broken = demand.essential and bool(demand.placed)
        order = -priority.value, not broken, workload.created, workload.uid
        return cls(demand, priority, workload.queue, order, likeness)


def by_queue(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Within a queue: priority, then age."""
    queues = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.order):
        queues[entry.queue].append(entry)
    return queues


def turns(
    entries: Iterable[Entry],
    quota: Quota,
    capacity: Callable[[], Mapping[str, int]],
    starved: Callable[[Entry], bool],
) -> Iterator[Entry]:
    """Queues go by priority, then by share. Shares are read anew after each entry's turn."""
    queues = by_queue(entries)
    if len(queues) == 1:
        yield from next(iter(queues.values()))
        return
    fleet = cache(capacity)

    def standing(name: str, position: int) -> tuple[int, bool, float, object, str, int]:
        head, rank = queues[name][position], -quota.queues.get(name, Queue()).priority
        return rank, not starved(head), quota.share(name, fleet()), head.order, name, position

    heap = sorted(standing(name, 0) for name in queues)
    while heap:
        *_, name, position = heapq.heappop(heap)
        yield queues[name][position]
        if position + 1 < len(queues[name]):
            heapq.heappush(heap, standing(name, position + 1))
