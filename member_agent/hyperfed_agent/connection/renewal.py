"""Saves and starts using the renewed credentials that the hub sends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from hyperfed.errors import ConfigError
from hyperfed_agent.connection.identity import Identity

log = logging.getLogger(__name__)
_READ_SECONDS = 5


class Renewal:
    """A credential is used only after it is saved, since using it may revoke the previous one."""

    def __init__(
        self,
        me: Identity,
        save: Callable[[Identity], Awaitable[None]],
        read: Callable[[], Awaitable[Identity | None]],
    ) -> None:
        self.me = me
        self.saved = asyncio.Event()
        """Set when `me` has a new credential that the hub should be told about."""
        self._save, self._read = save, read
        self._offer = ""
        self._offered = asyncio.Event()

    def offer(self, credential: str) -> None:
        self._offer = credential
        self._offered.set()

    async def catch_up(self) -> bool:
        """After a refusal, switch to a newer credential if another agent has saved one."""
        with suppress(ConfigError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                shared = await self._read()
            if shared and shared.succeeds(self.me):
                self.me = shared
                return True
        return False

    async def run(self) -> None:
        while True:
            await self._offered.wait()
            self._offered.clear()
            renewed = replace(self.me, credential=self._offer)
            # Replicas' clocks differ, and the hub ends all that rank below a credential in use.
            if self.me.succeeds(renewed):
                continue
            try:
                await self._save(renewed)
            except (ConfigError, OSError) as error:
                log.error("can't renew the credential, which will expire: %s", error)
            else:
                self.me = renewed
                self.saved.set()
                log.info("renewed the credential")
