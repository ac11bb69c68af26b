"""Says, with numbers, why pods don't fit a cluster's shared cards."""

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.card_fit import CardFit
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.model.text import counted

_CONTAINERS_NAMED = 3


def card_shortage(capacity: FreeCapacity, pod_set: PodSet) -> str:
    """Empty unless the cards are what holds the pods back most."""
    task, pods, shape = pod_set
    if not shape.cards:
        return ""
    slots = capacity.slots(shape)
    if slots >= capacity.slots(shape._replace(cards=None)):
        return ""
    asked = ", and ".join(map(str, shape.cards.requests[:_CONTAINERS_NAMED]))
    if slots:
        return (
            f"has room for {slots} of the {counted(pods, 'pod')} of task {task}: each needs {asked}"
        )
    fit, usable = CardFit.of(shape.cards, capacity.table.column), capacity.usable(shape)
    each = (fit.most_free(free) for free, nodes in capacity.buckets.items() if nodes & usable)
    memory, cores = max(each, default=(0, 0))
    most = f"the emptiest GPU has {memory} MiB and {cores}% of its cores free"
    return f"needs {asked} on one node; {most if memory else 'every GPU is full'}"
