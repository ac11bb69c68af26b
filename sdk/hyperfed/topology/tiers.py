"""Describes a cluster's network as tiers, each of which sorts the nodes into domains by labels.

A domain is a set of nodes with a fast network between them, such as a rack. Agents report
HyperNodes as labels that they make up, so the hub treats every source alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hyperfed.pods import HOSTNAME

MOST_TIERS = 16
_HYPERNODE_LABEL = "hypernode.hyperfed.io/tier-"


def hypernode_label(tier: int) -> str:
    """Return the made-up label whose value is a node's HyperNode of that tier."""
    return f"{_HYPERNODE_LABEL}{tier}"


class Tier(NamedTuple):
    labels: tuple[str, ...]
    """Its own label, and then those of the wider tiers. A domain is one path of their values."""
    number: int | None = None
    """None if Volcano's `networkTopology` can't refer to it."""
    names: tuple[str, ...] = ()

    @property
    def of_hypernodes(self) -> bool:
        """Whether its labels are made up, so that no pod can select by them."""
        return self.labels[0].startswith(_HYPERNODE_LABEL)

    @property
    def noun(self) -> str:
        """What messages call one of its domains."""
        if self.names:
            return self.names[0]
        if self.of_hypernodes:
            return f"HyperNode of tier {self.number}"
        return "node" if self.labels[0] == HOSTNAME else short_name(self.labels[0])


def short_name(label: str) -> str:
    return label.rpartition("/")[2]


def label_tiers(labels: Sequence[str], *, numbered: bool = True) -> tuple[Tier, ...]:
    """Return a tier for each label. The tightest comes first, and is tier 1."""
    return tuple(
        Tier(tuple(labels[position:]), position + 1 if numbered else None, (short_name(key), key))
        for position, key in enumerate(labels)
    )


class Topology(NamedTuple):
    """What an agent reports of its cluster's network."""

    tiers: tuple[Tier, ...] = ()
    """The numbered tiers, the tightest first."""
    others: tuple[Tier, ...] = ()
    """The further levels of Kueue's Topologies, which only a label can refer to."""
    broken: str = ""
    """Why its HyperNodes form no tree. Volcano then starts no job with a `networkTopology`."""
    unread: str = ""
    """Why the agent can't read HyperNodes or Topologies."""


NO_TOPOLOGY = Topology()
