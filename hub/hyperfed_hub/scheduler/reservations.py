"""Keeps freed capacity for a job that would otherwise be passed for ever."""

from collections.abc import Mapping
from typing import NamedTuple

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.node_fit import Room
from hyperfed_hub.cache.state import Federation
from hyperfed_hub.placement.planner import plan
from hyperfed_hub.placement.proposal import Plan
from hyperfed_hub.placement.ranking import nearness
from hyperfed_hub.placement.request import Demand


class Hold(NamedTuple):
    owner: str
    cluster: str
    pod_set: PodSet
    later: Room
    """The cluster's room once the work that the owner waits for has gone."""


def holds_for(owner: str, planned: Plan, later: Mapping[str, Room]) -> list[Hold]:
    return [
        Hold(owner, move.cluster, pod_set, later[move.cluster])
        for move in planned.moves
        for pod_set in move.template.pod_sets(move.group.object_name(move.position))
        if pod_set.pods and not move.parked
    ]


def starvation_holds(state: Federation, demand: Demand, rooms: Mapping[str, Room]) -> list[Hold]:
    """Where it would go if the hub's other work ended, in the clusters now closest to that.

    Nothing is held for a job that other tenants' pods keep out, since they may never end.
    """
    later = {name: state.members[name].vacated_room() for name in rooms}
    options = demand.wholes[0].options
    bias = {c: 1 / (2 + nearness(options[c], room)) for c, room in rooms.items() if c in options}
    planned = plan(demand, later, state.catalog.clusters, bias=bias, only_needed=True)
    return holds_for(str(demand.workload), planned, later) if planned else []


def apply_holds(rooms: dict[str, Room], holds: list[Hold]) -> None:
    for _, cluster, (_, pods, shape), later in holds:
        # A hold from an earlier pass says nothing about a cluster whose nodes changed since.
        if cluster in rooms and rooms[cluster].table is later.table:
            rooms[cluster] = rooms[cluster].hold(shape, pods, later)
