"""Reads what a cluster's agent has reported of its devices and of its allocated named claims."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import orjson

from hyperfed.dra.claims import CLAIM
from hyperfed.dra.inventory import INVENTORY, Inventory, read_inventory
from hyperfed.dra.objects import node_rules
from hyperfed.kinds.podsets import Ref
from hyperfed.pods import NodeRules

NO_INVENTORY = Inventory()


class ClusterDevices(NamedTuple):
    inventory: Inventory = NO_INVENTORY
    allocated: Mapping[Ref, NodeRules] = {}
    """For each named claim that has its devices, the nodes that can use them."""

    @classmethod
    def of(cls, contents: Mapping[Ref, str]) -> "ClusterDevices":
        if not (inventory := read_inventory(contents.get(INVENTORY, ""))):
            return NO_DEVICES
        claims = ((ref, _nodes_of(text)) for ref, text in contents.items() if ref.kind == CLAIM)
        return cls(inventory, {ref: nodes for ref, nodes in claims if nodes})


NO_DEVICES = ClusterDevices()


def concern_devices(fixtures: Iterable[Ref]) -> bool:
    """Whether a change of these can change a cluster's `ClusterDevices`."""
    return any(ref == INVENTORY or ref.kind == CLAIM for ref in fixtures)


@lru_cache(maxsize=1024)
def _nodes_of(content: str) -> NodeRules | None:
    try:
        rules = node_rules(orjson.loads(content)["allocatedOn"])
        hash(rules)
    except (ValueError, TypeError, AttributeError, KeyError):
        return None
    return rules
