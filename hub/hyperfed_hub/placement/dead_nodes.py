"""Keeps a workload's later attempts off the nodes that died under its pods.

A member's scheduler goes by taints, which come late and which many GPU pods tolerate.
"""

from collections.abc import Collection, Sequence

from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.records import Gang, changed
from hyperfed_hub.model.reports import AttemptId

_MOST_NODES = 32
"""The most nodes avoided in one cluster, since every pod's affinity lists them all."""


def noted(gang: Gang, id_: AttemptId, member: ClusterInfo, *, leaving: bool) -> Gang:
    """Add the dead nodes under that attempt. If it is `leaving`, forget those that recovered."""

    def is_dead(name: str) -> bool:
        return name in member.nodes and not member.nodes[name].ready

    cluster, report = member.spec.name, member.children.get(id_)
    known = [name for name in gang.dead_nodes.get(cluster, ()) if not leaving or is_dead(name)]
    found = sorted(filter(is_dead, report.usage)) if report else []
    names = tuple(dict.fromkeys((*known, *found)))[:_MOST_NODES]
    nodes = gang.dead_nodes | {cluster: names}
    return changed(gang, dead_nodes={name: dead for name, dead in nodes.items() if dead})


def avoided_nodes(gang: Gang, cluster: str, reserved: Sequence[Collection[str]]) -> tuple[str, ...]:
    """The dead nodes to avoid. A node that is reserved for the new attempt has recovered."""
    dead = gang.dead_nodes.get(cluster, ())
    return tuple(name for name in dead if not any(name in hosts for hosts in reserved))
