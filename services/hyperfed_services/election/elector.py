"""Stands for a role, serves a term when elected, and stands by again when deposed."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from hyperfed.errors import UnavailableError
from hyperfed_services.controllers.aggregator import Aggregator
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.store.etcd import StoreFullError
from hyperfed_services.store.leadership import DeposedError, Leadership, leader_key
from hyperfed_services.store.mirror import RETRY_SECONDS, Mirror

log = logging.getLogger(__name__)
Chore = Callable[[], Coroutine[object, object, None]]


@dataclass
class Elector:
    role: str
    mirror: Mirror
    leader_service: LeaderService
    identity: str
    address: str
    service: Callable[[Leadership], Controller | Aggregator]
    """Called for each term, so that nothing is remembered from an earlier one."""
    chores: Sequence[Chore] = ()
    """What else only the leader does."""
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once this process leads, or knows that for now it doesn't."""
    duties: Sequence[Callable[[Leadership], Coroutine[object, object, None]]] = ()
    """Chores whose writes hold only while the term does."""

    async def run(self) -> None:
        inherit = True
        while True:
            leadership = Leadership(self.mirror, self.role, self.identity, self.address)
            try:
                await self._stand(leadership, inherit)
                log.info("leading as %s", self.role)
                await self._serve(leadership)
            except* DeposedError:
                log.warning("no longer the leading %s; standing by", self.role)
            finally:
                await leadership.resign()
            inherit = False

    async def _stand(self, leadership: Leadership, inherit: bool) -> None:
        while True:
            with suppress(UnavailableError, StoreFullError):
                if await leadership.acquire(inherit=inherit):
                    return
                inherit = False
            self.decided.set()
            await asyncio.sleep(RETRY_SECONDS)
            while not inherit and self.mirror.revision_of(leader_key(self.role)):
                await asyncio.sleep(RETRY_SECONDS / 2)

    async def _serve(self, leadership: Leadership) -> None:
        service = self.service(leadership)
        with ExitStack() as term:
            term.callback(service.close)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(leadership.keep(), name=self.role)
                if isinstance(service, Controller):
                    await service.prepare()
                term.pop_all()  # From here on the office closes it.
                term.enter_context(self.leader_service.leading(self.role, leadership.term, service))
                if isinstance(service, Controller):
                    await service.queue_backlog()
                self.decided.set()
                for job in (service.run, *self.chores):
                    tasks.create_task(job(), name=self.role)
                for duty in self.duties:
                    tasks.create_task(duty(leadership), name=self.role)
