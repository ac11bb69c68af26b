"""Watches Kueue's objects while the member serves them, in the newest version that both know."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed.kueue import fixtures
from hyperfed_agent.core.cluster.kueue_queues import read_namespace, read_object
from hyperfed_agent.core.cluster.kueue_workloads import read_workload
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import NAMESPACE
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of

_VERSIONS = (f"{fixtures.GROUP}/v1beta2", f"{fixtures.GROUP}/v1beta1")
_DISCOVERY_SECONDS = 15
_RETRY_SECONDS = 1

_OnChange = Callable[[Any, Any], None]


class KueueWatches:
    """A failure here doesn't make the cluster unready. Only the kinds that Kueue manages wait."""

    def __init__(self, client: KubeClient, driver: Driver, on_status: Callable[[], None]) -> None:
        self._client, self._driver, self._on_status = client, driver, on_status
        self._informers: list[tuple[Informer[Any], _OnChange]] = []
        self.synced = False
        """It is known whether there is a Kueue. A report before that could let jobs pass it."""

    async def run(self) -> None:
        version = await self._served_version()
        while True:
            self._informers = self._informers_for(version) if version else []
            self._publish()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(i.run(), name=i.path) for i, _ in self._informers]
                watched = version
                while version == watched:
                    await asyncio.sleep(_DISCOVERY_SECONDS)
                    version = await self._served_version()
                for task in tasks:
                    task.cancel()
            for informer, on_change in self._informers:
                for item in informer.items.values():
                    on_change(item, None)

    async def _served_version(self) -> str:
        while True:
            try:
                groups = (await self._client.get("/apis")).get("groups") or ()
            except KubeError:
                # The agent's discovery of kinds fails too, and reports it.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            served = {v["groupVersion"] for group in groups for v in group.get("versions") or ()}
            return next((version for version in _VERSIONS if version in served), "")

    def _informers_for(self, version: str) -> list[tuple[Informer[Any], _OnChange]]:
        core = self._driver.core
        kinds = (Ref(version, kind) for kind in fixtures.OBJECTS)
        return [
            self._informer(NAMESPACE, read_namespace, core.kueue_queues.namespace_changed),
            self._informer(Ref(version, "Workload"), read_workload, core.kueue_workloads.changed),
            *(
                self._informer(kind, partial(read_object, kind), core.kueue_queues.object_changed)
                for kind in kinds
            ),
        ]

    def _informer(
        self, kind: Ref, read: Callable[[Json], Any], on_change: _OnChange
    ) -> tuple[Informer[Any], _OnChange]:
        def changed(old: object, new: object) -> None:
            on_change(old, new)
            self._driver.wake()

        path = path_of(kind)
        return Informer(self._client, path, changed, slim=read, on_status=self._publish), on_change

    def _publish(self) -> None:
        informers = [informer for informer, _ in self._informers]
        # What was read stays good through a short outage.
        failed = [i for i in informers if i.trouble and (i.forbidden or not i.synced.is_set())]
        listing = not all(informer.synced.is_set() for informer in informers)
        trouble = "its agent has yet to read the queues" if listing else ""
        if failed:
            first = failed[0]
            advice = "; upgrade the agent's chart" if first.forbidden else ""
            trouble = f"its agent can't read {first.path}: {first.trouble}{advice}"
        self._driver.core.kueue_queues.installed(trouble if informers else None)
        self.synced |= bool(failed) or not listing
        self._on_status()
