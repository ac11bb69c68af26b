"""Watches the member's HyperNodes and Kueue's Topologies, in the versions that it serves."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_agent.core.cluster.hypernodes import read_hypernode
from hyperfed_agent.core.cluster.topology import ClusterTopology, read_levels
from hyperfed_agent.watch.api_group import version_serving

_HYPERNODES = "topology.volcano.sh", "hypernodes"
_TOPOLOGIES = "kueue.x-k8s.io", "topologies"
_DISCOVERY_SECONDS = 30
_BATCH_SECONDS = 0.5
"""Each change has all nodes looked at again, so those that come together are taken together."""


class TopologyWatches:
    """A failure here doesn't make the cluster unready. Only jobs that name a tier wait."""

    def __init__(
        self, client: KubeClient, topology: ClusterTopology, on_change: Callable[[], None]
    ) -> None:
        self._client, self._topology, self._on_change = client, topology, on_change
        self._informers: dict[tuple[str, str], Informer[Any] | None] = {}
        self._changed = asyncio.Event()
        self.synced = False
        """Each kind has been read once, or has turned out to be absent or unreadable."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow(_HYPERNODES, read_hypernode), name="hypernodes")
            tasks.create_task(self._follow(_TOPOLOGIES, read_levels), name="topologies")
            while True:
                await self._changed.wait()
                self._changed.clear()
                self._publish()
                await asyncio.sleep(_BATCH_SECONDS if self.synced else 0)

    def _publish(self) -> None:
        informers = [informer for informer in self._informers.values() if informer]
        self.synced |= len(self._informers) == 2 and all(
            informer.synced.is_set() or informer.trouble for informer in informers
        )
        unread = [kind[1] for kind, each in self._informers.items() if each and _denied(each)]
        self._topology.sources_changed(
            self._items(_HYPERNODES),
            self._items(_TOPOLOGIES),
            f"its agent may not read {' or '.join(unread)}" if unread else "",
        )
        self._on_change()

    def _items(self, kind: tuple[str, str]) -> Iterator[Any]:
        informer = self._informers.get(kind)
        return iter(informer.items.values() if informer else ())

    async def _follow(self, kind: tuple[str, str], read: Callable[[Json], Any]) -> None:
        while True:
            if not (path := await self._served_path(*kind)):
                if self._informers.get(kind, True):
                    self._informers[kind] = None
                    self._changed.set()
                await asyncio.sleep(_DISCOVERY_SECONDS)
                continue
            informer = self._informers[kind] = Informer(
                self._client,
                path,
                lambda *_: self._changed.set(),
                slim=read,
                on_status=self._changed.set,
            )
            async with asyncio.TaskGroup() as tasks:
                task = tasks.create_task(informer.run(), name=path)
                while informer.served:
                    await asyncio.sleep(_DISCOVERY_SECONDS)
                task.cancel()

    async def _served_path(self, group: str, plural: str) -> str:
        try:
            version = await version_serving(self._client, group, plural)
        except KubeError:
            return ""
        return version and f"/apis/{version}/{plural}"


def _denied(informer: Informer[Any]) -> bool:
    return bool(informer.trouble) and informer.forbidden
