"""Watches the member's dynamic resource allocation (DRA) objects, in the version that it serves."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperfed.dra.claims import CLAIM, TEMPLATE
from hyperfed.dra.objects import read_class, read_slice
from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_agent.core.cluster.devices import read_claim
from hyperfed_agent.core.model import Ref
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of

_GROUP = "resource.k8s.io"
_VERSIONS = [f"{_GROUP}/{version}" for version in ("v1", "v1beta2", "v1beta1")]
_DISCOVERY_SECONDS = 30

_OnChange = Callable[[Any, Any], None]


class DeviceWatches:
    """A failure here doesn't make the cluster unready. Only jobs with ResourceClaims wait."""

    def __init__(self, client: KubeClient, driver: Driver, on_status: Callable[[], None]) -> None:
        self.settled = False
        """Whether the first listing has ended, even in failure. A full report waits for that."""
        self._client, self._driver, self._on_status = client, driver, on_status
        self._informers: dict[Informer[Any], _OnChange] = {}

    async def run(self) -> None:
        version = await self._served_version("")
        while True:
            async with asyncio.TaskGroup() as group:
                self._informers = self._informers_of(version) if version else {}
                tasks = [group.create_task(each.run(), name=each.path) for each in self._informers]
                self._status_changed()
                watched = version
                while version == watched:
                    await asyncio.sleep(_DISCOVERY_SECONDS)
                    version = await self._served_version(watched)
                for task in tasks:
                    task.cancel()
            for informer, on_change in self._informers.items():
                for item in informer.items.values():
                    on_change(item, None)

    async def _served_version(self, last: str) -> str:
        try:
            group = await self._client.get(f"/apis/{_GROUP}")
        except KubeError as error:
            return "" if error.status == 404 else last
        served = {each["groupVersion"] for each in group["versions"]}
        return next((version for version in _VERSIONS if version in served), "")

    def _informers_of(self, version: str) -> dict[Informer[Any], _OnChange]:
        devices = self._driver.core.devices
        kinds: dict[str, tuple[Callable[[Json], Any], _OnChange]] = {
            "DeviceClass": (read_class, devices.tracker.class_changed),
            "ResourceSlice": (read_slice, devices.tracker.slice_changed),
        }
        for kind in (CLAIM, TEMPLATE):
            kinds[kind] = partial(read_claim, Ref(version, kind)), devices.claim_changed
        return {
            Informer(
                self._client,
                path_of(Ref(version, kind)),
                partial(self._changed, on_change),
                slim=read,
                on_status=self._status_changed,
            ): on_change
            for kind, (read, on_change) in kinds.items()
        }

    def _changed(self, on_change: _OnChange, old: object, new: object) -> None:
        on_change(old, new)
        self._driver.wake()

    def _status_changed(self) -> None:
        """Slices without their claims would show devices as free, so it is all kinds or none."""
        unlisted = [each for each in self._informers if not each.synced.is_set()]
        blind = (each for each in self._informers if each.forbidden or each in unlisted)
        trouble = next((each.trouble for each in blind if each.trouble), "")
        state = "" if self._informers and not unlisted else None
        if trouble:
            state = f"its agent can't read its DRA devices: {trouble}"
        self._driver.core.devices.watches_changed(state)
        self.settled |= bool(trouble) or not unlisted
        self._on_status()
