"""Numbers the children and pods of a HyperJob that has plugins, and picks their rendezvous."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Workload
from hyperfed.manifests.objects import pod_addresses
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.records import Child, RankInfo, Rendezvous, Stage


def ranked(
    workload: Workload,
    children: Mapping[str, Child],
    starting: set[str],
    clusters: Mapping[str, ClusterSpec],
) -> Iterator[Child]:
    """The starting children with their ranks, and the placed ones whose ranks now change."""
    order = list(_in_order(workload, children))
    world, offset = sum(template.pods for _, template in order), 0
    rendezvous = _rendezvous(workload, order, clusters)
    # A process group shares one attempt number, which also names its rendezvous.
    shared = max(children[key].attempt for key in starting) if workload.torch else 0
    for index, (child, template) in enumerate(order):
        rank_info = RankInfo(workload.name, index, len(order), offset, world, rendezvous)
        if child and child.key in starting:
            yield replace(child, seat=rank_info, attempt=shared or child.attempt)
        elif child and child.placed and not workload.torch and child.seat not in (None, rank_info):
            yield replace(child, seat=rank_info)
        offset += template.pods


def _in_order(
    workload: Workload, children: Mapping[str, Child]
) -> Iterator[tuple[Child | None, Template]]:
    """A child that has no cluster yet keeps its ranks free."""
    for group in workload.groups.values():
        own = [child for child in children.values() if child.group == group.name]
        if group.open and own:
            yield from ((c, c.template) for c in sorted(own, key=lambda child: child.index))
            continue
        for index, share in enumerate(group.shares):
            child = children.get(group.key(index))
            wanted = group.variant(index, share)
            if child and child.stage is not Stage.WAITING:
                yield child, child.template
            elif child and child.fixed_source == wanted.fixed_digest:
                # It mostly returns to its cluster, whose overrides may have resized it.
                yield None, child.template
            else:
                yield None, wanted


def _rendezvous(
    workload: Workload,
    order: list[tuple[Child | None, Template]],
    clusters: Mapping[str, ClusterSpec],
) -> Rendezvous | None:
    if not (torch := workload.torch):
        return None
    parts = [
        (child, pod_set)
        for child, template in order
        for pod_set in template.pod_sets()
        if child and pod_set.pods and torch.includes(pod_set.name)
    ]
    if not parts:
        return None
    head, task = parts[0]
    pattern = clusters[head.cluster].pod_address if head.cluster in clusters else ""
    host = pod_addresses.host(
        pattern,
        pod=f"{head.name}-{task.name}-0",
        service=head.name,
        namespace=workload.namespace,
        cluster=head.cluster,
    )
    nodes = sum(pod_set.pods for _, pod_set in parts)
    own_name = pod_addresses.is_own_name(pattern)
    return Rendezvous(torch, nodes, host, head.key, task.name, own_name, isolated=True)
