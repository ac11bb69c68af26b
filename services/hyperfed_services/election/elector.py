"""Runs for election to one role, starts the role's services when elected, and then runs again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from hyperfed.errors import UnavailableError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.etcd import RETRY_SECONDS, StoreFullError
from hyperfed_services.store.leadership import DeposedError, Leadership, leader_key
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)

StartTerm = Callable[[Leadership, asyncio.TaskGroup], Awaitable[None]]
"""Starts what only the leader runs. The group's tasks are cancelled when the term ends."""


class Elector:
    def __init__(
        self, store: StoreWriter, role: str, identity: str, address: str, clock: Clock
    ) -> None:
        self._clock = clock
        self._store, self._listers, self._role, self._identity, self._address = (
            store,
            store.listers,
            role,
            identity,
            address,
        )
        self.decided = asyncio.Event()
        """Set once this process leads, or knows that for now it doesn't."""

    async def run(self, start: StartTerm) -> None:
        """Calls `start` anew for each term, so that nothing is remembered from an earlier one."""
        inherit = True
        while True:
            leadership = Leadership(
                self._store, self._role, self._identity, self._address, self._clock
            )
            try:
                await self._campaign(leadership, inherit)
                log.info("leading as %s", self._role)
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(leadership.keep(), name=self._role)
                    await start(leadership, tasks)
                    self.decided.set()
            except* DeposedError:
                log.warning("no longer the leading %s; standing by", self._role)
            finally:
                await leadership.resign()
            inherit = False

    async def _campaign(self, leadership: Leadership, inherit: bool) -> None:
        while True:
            with suppress(UnavailableError, StoreFullError):
                if await leadership.acquire(inherit=inherit):
                    return
                inherit = False
            self.decided.set()
            await self._clock.sleep(RETRY_SECONDS)
            while not inherit and self._listers.revision_of(leader_key(self._role)):
                await self._clock.sleep(RETRY_SECONDS / 2)
