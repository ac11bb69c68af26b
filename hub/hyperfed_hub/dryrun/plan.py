"""What the hub would do with some objects, worked out on the side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hyperfed import features
from hyperfed.fleet import Fleet
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import Workload, read_workload
from hyperfed.registry import kind_of
from hyperfed_hub.assignments.manifests import child_manifest
from hyperfed_hub.assignments.network_policy import Peers, peers_of
from hyperfed_hub.assignments.transaction import Transaction
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.quota import Quota
from hyperfed_hub.cache.state import FleetState, assumed_pods, charged
from hyperfed_hub.lifecycle import reconcile
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import MemberInfo, Node, Report
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import added_usage
from hyperfed_hub.placement.request import find_requests, minimum_children, settled_children
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.scheduler.reservations import Reservation, apply_reservations
from hyperfed_hub.status.explain import Explainer, Explanation


class Preview(NamedTuple):
    workload: Workload
    placed: bool
    children: list[tuple[Child, Json]]
    """Those with a cluster, each with the object that its member would get."""
    explanation: Explanation | None
    unmodelled: list[str]
    peers: Mapping[str, Peers] = {}


def state_of(fleet: Fleet) -> FleetState:
    """A fleet file names only nodes, so every cluster is taken to have what a job refers to."""
    state = FleetState()
    for cluster in fleet.clusters:
        state.put_object(cluster.manifest())
        nodes = cluster.expand()
        report = Report(full=True, usage={node.name: node.used for node in nodes})
        report.info = MemberInfo(
            gang_schedulers=cluster.gang_schedulers(),
            features=features.ALL,
            admission=frozenset(cluster.admission),
        )
        report.nodes = {
            n.name: Node(n.name, n.allocatable, n.labels, n.taints, unschedulable=n.unschedulable)
            for n in nodes
        }
        state.report(cluster.name, report)
        state.members[cluster.name].fixtures = None
    return state


def with_objects(catalog: Catalog, objects: Iterable[Json]) -> Catalog:
    changed = catalog.copy()
    for obj in objects:
        if not kind_of(obj).workload:
            changed.put(obj)
    return changed


def preview(
    state: FleetState, objects: Sequence[Json], now: float, reservations: Sequence[Reservation] = ()
) -> list[Preview]:
    """Workloads go in order, each seeing what earlier ones took. `state` is left as it is.

    An object with the UID of a stored workload is an edit of that one.
    """
    return [one for one in previewing(state, objects, now, reservations) if one]


def previewing(
    state: FleetState, objects: Sequence[Json], now: float, reservations: Sequence[Reservation] = ()
) -> Iterator[Preview | None]:
    """`preview`, a little at a time. Meanwhile `state` may change, but the room seen doesn't."""
    workloads = []
    for obj in objects:
        if kind_of(obj).workload:
            workloads.append(read_workload(obj, now))
            yield None
    catalog = with_objects(state.catalog, objects)
    members = {name: m.configured(catalog.clusters[name]) for name, m in state.members.items()}
    quota = Quota(catalog.queues, state.quota.used)
    edited: list[tuple[Workload, Placement]] = []
    leaving = defaultdict(set)
    for workload in workloads:
        before = state.placement(workload)
        after = _once_removed(workload, before, catalog, members, now, quota)
        edited.append((workload, after))
        # What an edit replaces makes room for its successor.
        quota.refund(charged(before))
        quota.charge(charged(after))
        old, new = dict(assumed_pods(before)), dict(assumed_pods(after))
        for cluster, id_ in old.keys() - new.keys():
            leaving[cluster].add(id_)
        # A failover is placed as it is decided.
        for (cluster, id_), assumed in new.items():
            if (cluster, id_) not in old and cluster in members:
                members[cluster] = members[cluster].assuming(id_, assumed)
    capacities = {
        name: member.capacity_without(leaving[name]) if name in leaving else member.free_capacity()
        for name, member in members.items()
    }
    explainer = Explainer(catalog, members, lambda: capacities, quota)
    own = {str(workload) for workload, _ in edited}
    apply_reservations(
        capacities, [reservation for reservation in reservations if reservation.owner not in own]
    )
    for workload, placement in edited:
        for request in find_requests(workload, placement, catalog, members):
            if planned := plan(request, capacities, catalog.clusters, quota):
                capacities.update(planned.capacities)
                quota.charge(added_usage(planned.moves))
                txn = Transaction(placement, now)
                txn.carry_out(planned.moves, workload, catalog, members)
                placement = txn.result()
        explanation = explainer.explain(workload, placement)
        yield _preview(workload, placement, catalog, explanation)


def _once_removed(
    workload: Workload,
    placement: Placement,
    catalog: Catalog,
    members: Mapping[str, ClusterInfo],
    now: float,
    quota: Quota,
) -> Placement:
    """The record when the members that answer have removed all that the edit takes away."""
    removed = set[tuple[str, int, str]]()
    while True:
        after = reconcile.advance(workload, placement, catalog, members, now, quota).placement
        assert after is not None
        known = (stone for stone in after.tombstones if stone.cluster in members)
        placement = replace(
            after, tombstones=tuple(stone for stone in known if not members[stone.cluster].ready)
        )
        # The members still report what only this preview has removed, so that may be buried anew.
        buried = {(stone.key, stone.attempt, stone.cluster) for stone in after.tombstones}
        if buried <= removed:
            return placement
        removed |= buried


def _preview(
    workload: Workload, placement: Placement, catalog: Catalog, explanation: Explanation | None
) -> Preview:
    children = [child for child in placement.children.values() if child.stage is not Stage.WAITING]
    enough = settled_children(workload, placement.children.values()) >= minimum_children(workload)
    unmodelled: Mapping[str, None] = {
        constraint: None
        for group in workload.groups.values()
        for constraint in group.template.anatomy.unmodelled()
    }
    return Preview(
        workload,
        enough,
        [(child, child_manifest(workload.uid, child, catalog)) for child in children],
        explanation,
        list(unmodelled),
        peers_of(placement),
    )
