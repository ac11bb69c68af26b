"""Reads the members' GPUs, nodes and networks from the controller's state.

The work runs in slices in the decision thread, so a large fleet holds up no call or decision.
"""

import base64
from collections.abc import Iterator

import orjson

from hyperfed import selectors
from hyperfed.errors import InvalidError
from hyperfed.gpu_types import matches
from hyperfed.jsontypes import Json
from hyperfed.transport import PART_BYTES
from hyperfed.v1 import inventory_pb2 as pb
from hyperfed_hub.status.gpu_inventory import GpuInventory
from hyperfed_hub.status.network_domains import describe_network
from hyperfed_hub.status.node_list import NodeFilter, Position, nodes_after
from hyperfed_services.controllers.controller import Controller

_PAGE_SIZE = 500
_MOST_LOOKED_AT = 20_000
"""A page ends after this many nodes, however few of them match."""


class Inventory:
    def __init__(self, controller: Controller) -> None:
        self._thread, self._members = controller.thread, controller.state.members
        self._scheduler, self._gpus = controller.scheduler, GpuInventory(controller.scheduler)

    async def gpus(self, request: pb.ListGpusRequest, now: float) -> pb.ListGpusResponse:
        wanted, by_cluster = request.gpu_types, list[list[Json]]()
        await self._thread.run_steps(self._gpus.by_cluster(now, request.cluster), by_cluster)
        rows = [row for rows in by_cluster for row in rows]
        if wanted:
            types = {row["type"] for row in rows if row["type"]}
            shown = {name for name in types if any(matches(each, name) for each in wanted)}
            rows = [row for row in rows if row["type"] in shown]
        rows.sort(key=lambda row: (not row["type"], row["type"]))
        return pb.ListGpusResponse(items=map(orjson.dumps, rows))

    async def network(self, request: pb.GetNetworkRequest, now: float) -> pb.GetNetworkResponse:
        network: Json = {}
        steps = describe_network(self._scheduler, now, request.cluster, network)
        await self._thread.run_steps(steps, [])
        return pb.GetNetworkResponse(network=orjson.dumps(network))

    async def nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        selector = selectors.parse(request.label_selector)
        wanted = NodeFilter(request.cluster, frozenset(request.names), selector)
        response = pb.ListNodesResponse()
        steps = self._fill(response, wanted, _read_token(request.page_token))
        await self._thread.run_steps(steps, [])
        return response

    def _fill(
        self, page: pb.ListNodesResponse, wanted: NodeFilter, after: Position
    ) -> Iterator[None]:
        size = 0
        for count, (position, row) in enumerate(nodes_after(self._members, wanted, after), 1):
            if row:
                page.items.append(encoded := orjson.dumps(row))
                size += len(encoded)
            if len(page.items) == _PAGE_SIZE or size > PART_BYTES or count == _MOST_LOOKED_AT:
                page.next_page_token = base64.urlsafe_b64encode(orjson.dumps(position)).decode()
                return
            yield


def _read_token(token: str) -> Position:
    try:
        cluster, node = orjson.loads(base64.urlsafe_b64decode(token)) if token else ("", "")
    except (ValueError, TypeError):
        raise InvalidError("the page token is not one that this hub gave") from None
    return str(cluster), str(node)
