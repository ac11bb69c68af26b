"""Finds what makes kube-scheduler give up on a pod, although other nodes could take it.

Its allocator returns an error, not "doesn't fit", when `allocationMode: All` can't be granted as
written. A selector that fails does the same, which `selection` finds.
"""

from collections.abc import Hashable

from hyperfed.dra.claims import ALL, Choice, ClaimSpec
from hyperfed.dra.inventory import UNIQUE, Inventory, Layout
from hyperfed_hub.cache.dra.allocator import MOST_IN_CLAIM
from hyperfed_hub.cache.dra.selection import select


def fault_of_all(spec: ClaimSpec, inventory: Inventory, layout: Layout) -> str:
    """Say why a claim's requests for all devices are an error on such a node, if they can be."""
    if not (asking := [choice for choice in spec.choices if choice.devices == ALL]):
        return ""

    def count(choice: Choice) -> int:
        selected = select(choice, inventory).selected
        pairs = zip(layout.groups, layout.counts, strict=True)
        return choice.devices or sum(n for group, n in pairs if group in selected)

    def values(choice: Choice, attribute: str) -> set[Hashable]:
        groups = select(choice, inventory).usable.intersection(layout.groups)
        return {group.value_of(attribute) for group in groups}

    if (fewest := sum(min(map(count, choices)) for choices in spec.requests)) > MOST_IN_CLAIM:
        return (
            f"with request {asking[0].name} for all devices, a claim comes to {fewest} on some "
            f"nodes, and may have {MOST_IN_CLAIM}"
        )
    for constraint in spec.constraints:
        earlier = set[Hashable]()
        for choices in spec.requests:
            covered = {c: values(c, constraint.attribute) for c in choices if constraint.covers(c)}
            for choice, own in covered.items():
                if choice.devices == ALL and own and not _agree(own, count(choice), earlier):
                    return (
                        f"request {choice.name} is for all devices, and on some nodes the claim's "
                        f"devices don't all agree in {constraint.attribute}"
                    )
            earlier = earlier.union(*covered.values()) - {None}
    return ""


def _agree(values: set[Hashable], devices: int, earlier: set[Hashable]) -> bool:
    if UNIQUE in values:
        return devices == 1 and not earlier
    return None not in values and len(values | earlier) == 1
