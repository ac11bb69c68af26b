"""Rules out clusters that lack the domains of a child's hard constraints, or can't enforce them."""

import re
from typing import NamedTuple

from hyperfed import features
from hyperfed.topology.constraints import Level
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.model.text import listed
from hyperfed_hub.plugins.interface import ChildInfo, Filter, Severity
from hyperfed_hub.plugins.topology.domains import tiers_for, widest
from hyperfed_hub.plugins.topology.reasons import existing_tiers
from hyperfed_hub.policy.catalog import Catalog

_MOST_CONSTRAINTS = 64
_FIRST_WITH_GATES = 27
"""Earlier versions of Kubernetes drop a pod's scheduling gates."""


class _Needs(NamedTuple):
    levels: tuple[Level, ...]
    """Those of its hard constraints."""
    for_volcano: bool
    partitions: bool
    obstacle: str
    """Why no cluster could enforce them."""


class HasTopology(Filter[_Needs]):
    severity = Severity.LACKING
    retry_on = frozenset({EventKind.AGENT, EventKind.NODES})

    def key(self, child: ChildInfo) -> _Needs | None:
        template = child.template
        pod_sets = template.pod_sets(child.group.object_name(0))
        if not (every := [each for pod_set in pod_sets for each in pod_set.shape.topology]):
            return None
        editable, obstacle = {name for name, _, _ in template.job.pod_templates()}, ""
        for name, _, shape in pod_sets:
            hard = [each for each in shape.topology if each.hard]
            cuts = sum(bool(each.size) for each in hard)
            if (hard and name not in editable) or (cuts and name in template.unmarked):
                obstacle = f"can't keep {name} in a domain, as it has no pod template of its own"
            elif cuts > 1:
                obstacle = f"can't keep {name} to two kinds of partition or slice at once"
        if (count := len({each.key for each in every})) > _MOST_CONSTRAINTS:
            obstacle = f"can't fit {count} topology constraints; the limit is {_MOST_CONSTRAINTS}"
        return _Needs(
            tuple({each.level: None for each in every if each.hard}),
            any(not each.level.label for each in every),
            any(each.hard and each.size for each in every),
            obstacle,
        )

    def check(self, key: _Needs, cluster: ClusterInfo, catalog: Catalog) -> str | None:
        topology = cluster.info.topology
        if key.obstacle:
            return key.obstacle
        if key.for_volcano and topology.broken:
            return f"its HyperNodes form no tree: {topology.broken}"
        for level in key.levels:
            tiers = tiers_for(topology, level)
            if not widest(cluster.table, tiers[-1:] if level.label else tiers):
                return _lacks(cluster, level, has_tier=bool(tiers))
        if key.partitions and features.PARTITIONS not in cluster.info.features:
            return "its agent is too old to keep partitions in their domains"
        minor = re.match(r"v1\.(\d{1,4})", cluster.info.kubernetes_version)
        if key.partitions and minor and int(minor[1]) < _FIRST_WITH_GATES:
            return f"needs Kubernetes 1.{_FIRST_WITH_GATES} to keep partitions in their domains"
        return None


def _lacks(cluster: ClusterInfo, level: Level, *, has_tier: bool) -> str:
    topology = cluster.info.topology
    if level.label:
        tiers = (*topology.tiers, *topology.others)
        others = (tier.labels[0] for tier in tiers if not tier.of_hypernodes)
        labels = listed(label for label in others if label != level.label)
        known = f"its topology labels are {labels}" if labels else "it reports no topology labels"
        return f"has no node with the label {level.label}; {known}"
    wanted = f"named {level.tier_name}" if level.tier_name else f"{level.tier} or lower"
    return f"has no {'node in a ' * has_tier}tier {wanted}; {existing_tiers(topology)}"
