"""Builds Volcano's HyperNodes for a cluster in a fleet file, from its nodes' topology labels."""

import re
from collections import defaultdict

from hyperfed.fleet import FleetCluster
from hyperfed.jsontypes import Json
from hyperfed.topology.tiers import short_name


def hypernodes(cluster: FleetCluster) -> list[Json]:
    members = defaultdict[tuple[int, str], dict[tuple[str, str], None]](dict)
    names: dict[tuple[str | None, ...], str] = {}
    for node in cluster.expand() if cluster.topology_source == "HyperNodes" else ():
        member = "Node", node.name
        for tier in range(len(cluster.topology)):
            path = tuple(map(node.labels.get, cluster.topology[tier:]))
            if path[0] is not None:
                name = names.get(path) or names.setdefault(path, _name(path, set(names.values())))
                members[tier, name][member] = None
                member = "HyperNode", name
    return [
        {
            "kind": "HyperNode",
            "metadata": {"name": name},
            "spec": {
                "tier": tier + 1,
                "tierName": short_name(cluster.topology[tier]),
                "members": [
                    {"type": kind, "selector": {"exactMatch": {"name": member}}}
                    for kind, member in own
                ],
            },
        }
        for (tier, name), own in members.items()
    ]


def _name(path: tuple[str | None, ...], taken: set[str]) -> str:
    words = re.findall("[a-z0-9]+", " ".join(filter(None, reversed(path))).lower())
    name = "-".join(words)[:200].strip("-") or "domain"
    return f"{name}-{len(taken)}" if name in taken else name
