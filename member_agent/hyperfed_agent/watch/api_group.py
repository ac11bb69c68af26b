"""Watches the kinds of an API group that a member may lack, gain, or serve in a new version."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_agent.core.model import Ref
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of

_DISCOVERY_SECONDS = 15
_RETRY_SECONDS = 1

OnChange = Callable[[Any, Any], None]
Handlers = tuple[Callable[[Json], Any], OnChange]
"""What reduces an object of one kind, and what follows the changes of the result."""


async def served_versions(client: KubeClient, group: str) -> list[str]:
    """Return each `apiVersion` of the group, the member's preferred one first."""
    try:
        found = await client.get(f"/apis/{group}")
    except KubeError as error:
        if error.status == 404:
            return []
        raise
    return [each["groupVersion"] for each in found.get("versions") or ()]


async def version_serving(client: KubeClient, group: str, plural: str) -> str:
    """Return the first `apiVersion` that has the resource, or "". It may not be the preferred."""
    for version in await served_versions(client, group):
        resources = (await client.get(f"/apis/{version}")).get("resources") or ()
        if any(resource["name"] == plural for resource in resources):
            return version
    return ""


class ApiGroupWatches(ABC):
    """A failure here doesn't make the cluster unready. Only the jobs that need the kinds wait."""

    def __init__(self, client: KubeClient, driver: Driver, on_status: Callable[[], None]) -> None:
        self._client, self._driver, self._on_status = client, driver, on_status
        self._informers: dict[Informer[Any], OnChange] = {}
        self.synced = False
        """Whether the first listing has ended, even in failure. A full report waits for that."""

    @abstractmethod
    async def _served_kinds(self) -> list[Ref]:
        """Ask discovery which kinds to watch. It may raise KubeError."""

    @abstractmethod
    def _handlers(self, kind: Ref) -> Handlers:
        """Return those for one of the served kinds."""

    @abstractmethod
    def _report(self, failed: Informer[Any] | None, *, listed: bool) -> None:
        """Tell the core whether every kind has been listed, and of one that can't be read."""

    async def run(self) -> None:
        kinds = await self._discover()
        while True:
            self._informers = dict(map(self._informer, kinds))
            self._status_changed()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each.run(), name=each.path) for each in self._informers]
                watched = kinds
                while kinds == watched:
                    await asyncio.sleep(_DISCOVERY_SECONDS)
                    kinds = await self._discover()
                for task in tasks:
                    task.cancel()
            for informer, on_change in self._informers.items():
                for item in informer.items.values():
                    on_change(item, None)

    async def _discover(self) -> list[Ref]:
        while True:
            try:
                return await self._served_kinds()
            except KubeError:
                # The agent's discovery of the kinds of job fails too, and reports it.
                await asyncio.sleep(_RETRY_SECONDS)

    def _informer(self, kind: Ref) -> tuple[Informer[Any], OnChange]:
        read, on_change = self._handlers(kind)
        changed, status = partial(self._changed, on_change), self._status_changed
        return Informer(
            self._client, path_of(kind), changed, slim=read, on_status=status
        ), on_change

    def _changed(self, on_change: OnChange, old: object, new: object) -> None:
        on_change(old, new)
        self._driver.wake()

    def _status_changed(self) -> None:
        unlisted = [each for each in self._informers if not each.synced.is_set()]
        # What was read stays good through a short outage.
        blind = (each for each in self._informers if each.forbidden or each in unlisted)
        failed = next((each for each in blind if each.trouble), None)
        self._report(failed, listed=not unlisted)
        self.synced |= bool(failed) or not unlisted
        self._on_status()
