"""Gives the client its methods that show the members' GPUs, nodes and networks."""

import builtins
from collections.abc import AsyncGenerator

from hyperfed.client.retries import Caller
from hyperfed.resources import ClusterNetwork, GpuCount, MemberNode
from hyperfed.v1 import inventory_pb2


class InventoryCalls(Caller):
    async def gpus(self, *types: str, cluster: str = "") -> builtins.list[GpuCount]:
        """Count the GPUs of each type in each cluster. `types` match as in `gpu-types`."""
        request = inventory_pb2.ListGpusRequest(cluster=cluster, gpu_types=types)
        response = await self._call("ListGpus", request)
        return [GpuCount.model_validate_json(item) for item in response.items]

    async def network(self, cluster: str) -> ClusterNetwork:
        """Return a cluster's network domains, tier by tier, with what is free in each."""
        response = await self._call("GetNetwork", inventory_pb2.GetNetworkRequest(cluster=cluster))
        return ClusterNetwork.model_validate_json(response.network)

    async def nodes(
        self, *names: str, cluster: str = "", selector: str = ""
    ) -> AsyncGenerator[MemberNode]:
        """Yield the members' nodes by cluster and name. They are fetched a page at a time."""
        request = inventory_pb2.ListNodesRequest(
            cluster=cluster, names=names, label_selector=selector
        )
        while True:
            response = await self._call("ListNodes", request)
            for item in response.items:
                yield MemberNode.model_validate_json(item)
            if not response.next_page_token:
                return
            request.page_token = response.next_page_token
