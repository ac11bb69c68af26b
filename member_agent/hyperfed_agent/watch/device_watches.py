"""Watches the member's dynamic resource allocation (DRA) objects, in the version that it serves."""

import asyncio
from functools import partial
from typing import Any

from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_agent.core.cluster.device_claims import DeviceClaims, has_devices, read_claim
from hyperfed_agent.core.model import ObjectInfo, Ref
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of

_GROUP = "resource.k8s.io"
_DISCOVERY_SECONDS = 30


class DeviceWatches:
    """A failure here doesn't make the cluster unready. Only jobs with ResourceClaims wait."""

    def __init__(self, client: KubeClient, driver: Driver) -> None:
        self._client, self._driver = client, driver
        self._published: set[Ref] = set()

    async def run(self) -> None:
        version = await self._served_version("")
        while True:
            async with asyncio.TaskGroup() as group:
                informers = self._informers(version) if version else []
                tasks = [group.create_task(each.run(), name=each.path) for each in informers]
                watched = version
                while version == watched:
                    await asyncio.sleep(_DISCOVERY_SECONDS)
                    version = await self._served_version(watched)
                for task in tasks:
                    task.cancel()
            for ref in list(self._published):
                self._publish(ref, None)

    async def _served_version(self, last: str) -> str:
        try:
            group = await self._client.get(f"/apis/{_GROUP}")
        except KubeError as error:
            return "" if error.status == 404 else last
        return str(group["preferredVersion"]["groupVersion"])

    def _informers(self, version: str) -> list[Informer[Any]]:
        claims = DeviceClaims(self._publish)
        classes, slices = Ref(version, "DeviceClass"), Ref(version, "ResourceSlice")
        return [
            Informer(self._client, path_of(classes), claims.class_changed, slim=_name),
            Informer(self._client, path_of(slices), claims.slice_changed, slim=has_devices),
            *(
                Informer(
                    self._client, path_of(ref), claims.claim_changed, slim=partial(read_claim, ref)
                )
                for ref in (Ref(version, "ResourceClaim"), Ref(version, "ResourceClaimTemplate"))
            ),
        ]

    def _publish(self, ref: Ref, claim: ObjectInfo | None) -> None:
        (self._published.add if claim else self._published.discard)(ref)
        self._driver.core.device_claim_changed(ref, claim)
        self._driver.wake()


def _name(obj: Any) -> str:
    return str(obj["metadata"]["name"])
