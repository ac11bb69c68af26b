"""Lets one hub decide at a time, and makes etcd refuse the writes of any other."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.mirror import RETRY_SECONDS, Mirror

log = logging.getLogger(__name__)
_LEASE_SECONDS = 5
_KEY = fmt.key(fmt.GUARDS, fmt.LEADER)


class DeposedError(HyperfedError):
    """Another hub leads."""


class Leadership:
    """A hub that restarts under the same `identity` needn't wait for its old lease to run out."""

    def __init__(self, mirror: Mirror, identity: str) -> None:
        self._mirror, self._etcd, self._identity = mirror, mirror.etcd, identity
        self._lease = self._fence = 0
        self._lock = asyncio.Lock()

    async def acquire(self) -> None:
        told = False
        while True:
            try:
                return await self.renew()
            except DeposedError as error:
                if not told:
                    log.info("%s; waiting for it to stop", error)
                told = True
                await asyncio.sleep(RETRY_SECONDS)

    async def renew(self) -> None:
        """Rewrite the leader key. Then the mirror is current, and no earlier write can land."""
        async with self._lock:
            while True:
                try:
                    if await self._claim():
                        return
                except (UnavailableError, StoreFullError):
                    await asyncio.sleep(RETRY_SECONDS)

    async def _claim(self) -> bool:
        entry = await self._etcd.get(_KEY)
        if entry.value and (holder := fmt.decode(entry.value)["holder"]) != self._identity:
            raise DeposedError(f"the hub {holder} leads on this etcd")
        if not (self._lease and await self._etcd.keep_alive(self._lease)):
            self._lease = await self._etcd.grant(_LEASE_SECONDS)
        value = fmt.encode({"holder": self._identity})
        result = await self._mirror.commit(
            Txn({_KEY: value}, {_KEY: entry.revision}, lease=self._lease)
        )
        if result.done:
            self._fence = result.revision
        return result.done

    async def keep(self) -> None:
        """Runs until another hub has taken over, and then raises DeposedError."""
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 5)
            with contextlib.suppress(UnavailableError):
                if not await self._etcd.keep_alive(self._lease):
                    await self.renew()

    async def commit(self, txn: Txn) -> bool:
        """False if the writes didn't happen or may have. The mirror then shows which."""
        fence = self._fence
        try:
            if (await self._mirror.commit(replace(txn, expect=txn.expect | {_KEY: fence}))).done:
                return True
        except (UnavailableError, StoreFullError) as error:
            log.warning("a write failed: %s", error)
            await asyncio.sleep(RETRY_SECONDS)
        await self.renew()
        return False

    async def resign(self) -> None:
        with contextlib.suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(1):
                await self._etcd.revoke(self._lease)
