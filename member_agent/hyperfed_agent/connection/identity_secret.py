"""Reads and writes the Secret through which a cluster's agents share their identity."""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable

from hyperfed.errors import ConfigError
from hyperfed.jitter import jittered
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_agent.core.resources import SECRET
from hyperfed_agent.election.election import NAME, Election
from hyperfed_agent.paths import path_of

log = logging.getLogger(__name__)


class IdentitySecret:
    """The Secret has none of hyperfed's marks, so it is never deleted as an unused dependency."""

    def __init__(self, client: KubeClient, namespace: str, election: Election) -> None:
        self.ref = SECRET.at(namespace, NAME)
        self._client = client
        self._election = election

    async def read(self) -> dict[str, bytes]:
        data = (await self._persist(self._get)).get("data") or {}
        return {key: base64.b64decode(value) for key, value in data.items()}

    async def write(self, entries: dict[str, bytes]) -> None:
        data = {key: base64.b64encode(value).decode() for key, value in entries.items()}

        async def put() -> Json:
            live = await self._get()
            await self._election.until(lambda: self._election.writable_for)
            if live:
                return await self._client.replace(path_of(self.ref), live | {"data": data})
            obj = {"metadata": {"name": NAME}, "data": data}
            return await self._client.create(path_of(self.ref.at(self.ref.namespace)), obj)

        await self._persist(put)

    async def _get(self) -> Json:
        try:
            return await self._client.get(path_of(self.ref))
        except KubeError as error:
            if error.status == 404:
                return {}
            raise

    async def _persist(self, action: Callable[[], Awaitable[Json]]) -> Json:
        failures = 0
        while True:
            try:
                return await action()
            except KubeError as error:
                # Only the status, since a webhook's message may quote the credential.
                why = f"HTTP {error.status}" if error.status else error.message
                if error.status in (400, 403, 422):
                    raise ConfigError(f"can't keep the identity in the {self.ref}: {why}") from None
                log.warning("can't use the %s yet: %s", self.ref, why)
            failures += 1
            await asyncio.sleep(jittered(failures, 0.1, 5))
