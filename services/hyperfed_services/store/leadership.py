"""Lets one hub fill a role at a time, and makes etcd refuse the writes of any other."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import replace

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import RETRY_SECONDS, StoreFullError, Txn
from hyperfed_services.store.seal import SEAL
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)
LEASE_SECONDS = 4
_CERTAIN_SECONDS = 3
"""Well short of the lease, since etcd's clock may run faster than ours."""
_KEEP_SECONDS = 0.5
_FULL_SECONDS = 1


def leader_key(role: str) -> str:
    return fmt.key(fmt.GUARDS, fmt.LEADER, role)


class DeposedError(HyperfedError):
    """Another hub leads, or has led since this term began."""


class Leadership:
    """One term in one role. It outlasts a lapse of its lease if nobody else led meanwhile."""

    def __init__(
        self, store: StoreWriter, role: str, identity: str, address: str, clock: Clock
    ) -> None:
        self._clock = clock
        self._store, self._listers, self._etcd, self._identity = (
            store,
            store.listers,
            store.etcd,
            identity,
        )
        self._key, self._term_key = leader_key(role), fmt.key(fmt.GUARDS, fmt.TERM, role)
        self.term = secrets.token_hex(8)
        self._value = fmt.encode({"holder": identity, "address": address, "term": self.term})
        self._lease = self._fence = 0
        self._held = 0
        """The lease that the leader key is known to hang on. `_lease` may be a newer one."""
        self._lock = asyncio.Lock()
        self._confirmed = 0.0, 0.0
        self.lapses = 0
        """How often it has become certain again after a time of doubt."""

    @property
    def certain(self) -> bool:
        """Whether the lease can't have run out. The wall clock also counts a suspended machine."""
        monotonic, wall = self._confirmed
        return max(self._clock.monotonic() - monotonic, self._clock.now() - wall) < _CERTAIN_SECONDS

    async def until_certain(self) -> None:
        while not self.certain:
            await self._clock.sleep(RETRY_SECONDS / 4)

    def _confirm(self, asked: tuple[float, float]) -> None:
        self.lapses += not self.certain
        self._confirmed = asked

    async def acquire(self, *, inherit: bool) -> bool:
        """With `inherit`, a hub that has restarted needn't wait for its old lease to run out."""
        entry = await self._etcd.get(self._key)
        if entry.value and entry.value != self._value:
            own = fmt.decode(entry.value)["holder"] == self._identity
            if not (inherit and own):
                return False
        return await self._claim({self._key: entry.revision})

    async def _claim(self, expect: dict[str, int]) -> bool:
        asked = self._clock.monotonic(), self._clock.now()
        if not (self._lease and await self._etcd.keep_alive(self._lease)):
            self._lease = await self._etcd.grant(LEASE_SECONDS)
        txn = Txn(
            dict.fromkeys((self._key, self._term_key), self._value),
            expect | {SEAL: self._listers.revision_of(SEAL)},
            leases={self._key: self._lease},
        )
        result = await self._store.commit(txn)
        if result.done:
            self._fence, self._held = result.revision, self._lease
            self._confirm(asked)
        return result.done

    async def _own_term(self) -> int:
        entry = await self._etcd.get(self._term_key)
        if entry.value != self._value:
            self._confirmed = 0.0, 0.0
            raise DeposedError("another term has begun")
        return entry.revision

    async def renew(self) -> None:
        """Rewrite the leader key. Then the cache is current, and no earlier write can land."""
        async with self._lock:
            while True:
                try:
                    if await self._claim({self._term_key: await self._own_term()}):
                        return
                except UnavailableError:
                    await self._clock.sleep(RETRY_SECONDS)
                except StoreFullError:
                    await self._clock.sleep(_FULL_SECONDS)

    async def keep(self) -> None:
        """Runs until another hub has taken over, and then raises DeposedError."""
        while True:
            asked, lease = (self._clock.monotonic(), self._clock.now()), self._held
            try:
                alive = await self._etcd.keep_alive(lease)
                # An etcd member that has lost its quorum may still renew a lease, but not read.
                named = (await self._etcd.get(self._key)).value == self._value
            except UnavailableError:
                await self._clock.sleep(RETRY_SECONDS / 2)
                continue
            if alive and named:
                self._confirm(asked)
            elif not self._lock.locked():
                await self.renew()
            await self._clock.sleep(_KEEP_SECONDS)

    async def commit(self, txn: Txn) -> bool:
        """False if the writes didn't happen or may have. The listers then show which."""
        fenced = replace(txn, expect=txn.expect | {self._key: self._fence})
        try:
            if (await self._store.commit(fenced)).done:
                return True
        except (UnavailableError, StoreFullError) as error:
            log.warning("a write failed: %s", error)
            await self._clock.sleep(RETRY_SECONDS)
        await self.renew()
        return False

    async def resign(self) -> None:
        self._confirmed = 0.0, 0.0
        with contextlib.suppress(UnavailableError, TimeoutError):
            async with self._clock.timeout(1):
                # Revoking a lease that has run out is an error, which would pass for a bad member.
                if self._lease and await self._etcd.keep_alive(self._lease):
                    await self._etcd.revoke(self._lease)
