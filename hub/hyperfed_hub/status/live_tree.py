"""Builds a stored workload's tree, with where each part runs and how much of it is ready."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from hyperfed.jsontypes import Json
from hyperfed.kinds.defined.statuses import word_for
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import Group, Workload
from hyperfed.registry import HYPERJOB
from hyperfed.trees import Node, Pod, Totals, build_tree
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.placement.children import as_placed


@dataclass(slots=True)
class ObservedPods:
    """What could be learned of one child's present attempt. None stands for not known."""

    ready: Mapping[str, int] | None = None
    """By task."""
    pods: Sequence[tuple[str, Pod]] | None = None
    """Each with its task."""
    notes: list[str] = field(default_factory=list)


def live_tree(
    obj: Json,
    workload: Workload,
    placement: Placement,
    observed_by_child: Mapping[str, ObservedPods],
) -> Node:
    """`obj` is as clients see it, with its status. The pods are by child key."""
    root, status = build_tree(obj), obj["status"]
    workload = as_placed(workload, placement.children.values())
    known = {(child.group, child.index): child for child in placement.children.values()}
    shape_of = cache(lambda template: build_tree(template.manifest))
    groups: dict[str, list[Node]] = {name: [] for name in workload.groups}
    for entry in status["children"]:
        name, index = entry.get("group", ""), entry["index"]
        child = known.get((name, index))
        shape = shape_of(_template(workload.groups[name], index, child))
        node = replace(_copy(shape), name=entry["name"], namespace="")
        _show_child(node, entry, child, observed_by_child.get(child.key) if child else None)
        groups[name].append(node)
    if workload.kind is HYPERJOB:
        _gather(root, [_gather(node, groups[node.name]) for node in root.children])
    elif len(groups[""]) == 1:
        root = replace(groups[""][0], name=root.name, namespace=root.namespace)
    else:
        _gather(root, groups[""])
    if [entry["phase"] for entry in status["children"]] == ["Unknown"]:
        root.status = _status("Unknown", False)
    else:
        degraded = status.get("gang", {}).get("minAvailableBreached") or "Degraded" in root.status
        root.status = _status(status["phase"], degraded)
    ended = (c.get("message", "") for c in status.get("conditions", ())[:1])
    why = status.get("waiting", {}).get("message") or next(ended, "")
    root.note = _joined(why if status["phase"] != "Completed" else "", root.note)
    return root


def _template(group: Group, index: int, child: Child | None) -> Template:
    if child and child.stage is not Stage.WAITING:
        return child.template
    if child and group.open:
        return group.variant(index, child.share)
    return group.variant(index, group.shares[index] if index < len(group.shares) else None)


def _copy(node: Node) -> Node:
    return replace(node, children=[_copy(child) for child in node.children])


def _status(phase: str, degraded: bool) -> tuple[str, ...]:
    return word_for(phase), *(["Degraded"] if degraded else [])


def _joined(*notes: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, notes)))


def _show_child(
    node: Node, entry: Json, child: Child | None, observed: ObservedPods | None
) -> None:
    phase, seen = entry["phase"], observed or ObservedPods()
    # The status may be a moment behind the placement, which the pods were listed for.
    cluster = child.cluster if child and child.stage is not Stage.WAITING else ""
    ready, unreported = seen.ready, ""
    if seen.pods is not None:
        ready = Counter(task for task, pod in seen.pods if pod.ready)
    elif not (child and child.stage is Stage.CREATED):
        ready = {}
    elif phase == "Unknown":
        ready = None
    elif ready is None and not seen.notes:
        unreported = f"no counts: {cluster} has yet to report on it"
    for part in node.walk():
        part.cluster = cluster
    if ready is not None:
        _count(node, ready)
        node.ready = sum(ready.values())
    if seen.pods is not None:
        _attach_pods(node, seen.pods)
    node.status = _status(phase, entry.get("minAvailableBreached", False))
    message = "" if phase == "Completed" else entry.get("message", "")
    unsized = "" if cluster or "replicas" in entry else "the hub has yet to choose its size"
    node.note = _joined(node.note, message, *seen.notes, unreported, unsized)


def _count(node: Node, ready: Mapping[str, int]) -> int:
    own = ready.get(node.part, 0) if node.part else 0
    node.ready = own + sum(_count(child, ready) for child in node.children)
    return node.ready


def _attach_pods(job: Node, pods: Sequence[tuple[str, Pod]]) -> None:
    """A pod of no known part, such as one that an operator added, goes to the job itself."""
    parts = {node.part: node for node in job.walk() if node.part}
    for node in parts.values():
        node.pod_list = []
    # By length first, so that worker-10 comes after worker-9.
    for task, pod in sorted(pods, key=lambda item: (len(item[1].name), item[1].name)):
        node = parts.get(task, job)
        if node.pod_list is None:
            node.pod_list = []
        node.pod_list.append(pod)


def _gather(node: Node, children: list[Node]) -> Node:
    """Its totals become those of the children as they run, with splits and overrides."""
    node.children, node.part = children, ""
    node.totals = Totals.sum(child.totals for child in children)
    clusters = {child.cluster for child in children}
    node.cluster = clusters.pop() if len(clusters) == 1 else ""
    counts = [child.ready for child in children if child.ready is not None]
    node.ready = sum(counts) if counts or not children else None
    unknown = sorted({n.cluster for n in node.walk() if n.ready is None and n.cluster})
    if unknown and counts:
        node.note = f"the ready count leaves out {', '.join(unknown)}"
    return node
