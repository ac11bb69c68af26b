"""Compares the children that a workload's manifest asks for with those that it has."""

from collections import defaultdict
from collections.abc import Iterable

from hyperfed.kinds.podsets import PodSet
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group, Workload
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.placement.required_nodes import with_node_affinity


def divisible(group: Group) -> bool:
    return group.template.job.divisible


def total_children(workload: Workload) -> int:
    """An open group counts as one child."""
    return sum(group.replicas for group in workload.groups.values())


def minimum_children(workload: Workload) -> int:
    """How many children must run for the gang to be of use. An open group counts as one."""
    total = total_children(workload)
    return min(workload.min_available or total, total)


def settled_children(workload: Workload, children: Iterable[Child]) -> int:
    """How many count towards the minimum: the placed and the ended, and whole open groups."""
    stages = defaultdict(list)
    for child in children:
        stages[child.group].append(child.stage is not Stage.WAITING)
    return sum(
        all(stages[name]) if group.open else sum(stages[name])
        for name, group in workload.groups.items()
        if name in stages
    )


def is_whole(group: Group, children: Iterable[Child]) -> bool:
    """False for a split whose children have more or fewer pods than its manifest."""
    shares = [c.share for c in children if c.group == group.name and c.share is not None]
    return not (group.open and shares) or sum(shares) == group.divided_pods


def added_pods(child: Child, wanted: Template) -> tuple[PodSet, ...]:
    """How many pods of each pod set a running child lacks to become `wanted`."""
    now = child.template.pod_sets(child.name)
    then = with_node_affinity(child.template.updated_to(wanted), child).pod_sets(child.name)
    return tuple(b._replace(pods=max(b.pods - a.pods, 0)) for a, b in zip(now, then, strict=True))


def as_placed(workload: Workload, children: Iterable[Child]) -> Workload:
    """Return the workload in the size that its children have, if it has the annotation `gpus`.

    A waiting child's size counts only while the annotation still lists its total.
    """
    if not workload.size:
        return workload
    sizes = [
        (child.attempt, child.placed, size)
        for child in children
        if (size := child.template.size)
        and (child.stage is not Stage.WAITING or size.total in workload.options.gpus)
    ]
    # After a restore, the record may also have children of an earlier attempt's size.
    return workload.sized(max(sizes)[-1]) if sizes else workload


def lacks_nothing(workload: Workload, placement: Placement) -> bool:
    """Whether every child has a cluster and the right size. It is quick, as most calls say yes."""
    by_group = defaultdict(list)
    for child in placement.children.values():
        if child.stage is Stage.WAITING:
            return False
        by_group[child.group].append(child)
    groups = as_placed(workload, placement.children.values()).groups
    return all(_as_wanted(group, by_group[name]) for name, group in groups.items())


def _as_wanted(group: Group, children: list[Child]) -> bool:
    if not is_whole(group, children):
        return False
    return len(children) >= max(group.replicas, 1) and all(
        wanted_share(group, child) == (child.share,)
        and child.source == group.variant(child.index, child.share).digest
        for child in children
    )


def wanted_share(group: Group | None, child: Child) -> tuple[int | None] | None:
    """The share that the manifest now gives a child, or None if it has no such child."""
    if group is None or not group.replicas:
        return None
    if not group.open:
        return (group.shares[child.index],) if child.index < group.replicas else None
    if group.auto and child.share is None:
        # It is from before the group was split, and starts from the size that it has.
        divided = group.template.pod_sets()[group.divided_task].name
        return (next((s.pods for s in child.template.pod_sets() if s.name == divided), 0) or 1,)
    return (child.share,)
