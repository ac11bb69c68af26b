"""Keeps freed capacity for a job that would otherwise be passed for ever."""

from collections.abc import Mapping
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Proposal
from hyperfed_hub.placement.ranking import nearness
from hyperfed_hub.placement.request import GangRequest


class Reservation(NamedTuple):
    owner: str
    cluster: str
    pod_set: PodSet
    later: FreeCapacity
    """The cluster's room once the work that the owner waits for has gone."""


def reservations_for(
    owner: str, planned: Proposal, later: Mapping[str, FreeCapacity]
) -> list[Reservation]:
    return [
        Reservation(owner, move.cluster, pod_set, later[move.cluster])
        for move in planned.moves
        for pod_set in move.template.pod_sets(move.group.object_name(move.position))
        if pod_set.pods and not move.parked
    ]


def reservations_for_starved(
    state: FleetState, request: GangRequest, capacities: Mapping[str, FreeCapacity]
) -> list[Reservation]:
    """Where it would go if the hub's other work ended, in the clusters now closest to that.

    Nothing is held for a job that other tenants' pods keep out, since they may never end.
    """
    later = {name: state.members[name].vacated_capacity() for name in capacities}
    options = request.all_children[0].options
    bias = {
        c: 1 / (2 + nearness(options[c], capacity))
        for c, capacity in capacities.items()
        if c in options
    }
    planned = plan(request, later, state.catalog.clusters, bias=bias, only_needed=True)
    return reservations_for(str(request.workload), planned, later) if planned else []


def apply_reservations(
    capacities: dict[str, FreeCapacity], reservations: list[Reservation]
) -> None:
    for _, cluster, (_, pods, shape), later in reservations:
        # A hold from an earlier pass says nothing about a cluster whose nodes changed since.
        if cluster in capacities and capacities[cluster].table is later.table:
            capacities[cluster] = capacities[cluster].reserve(shape, pods, later)
