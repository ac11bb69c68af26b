"""Elects one of a cluster's agents as the leader, through a Lease in the member."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref
from hyperfed_agent.paths import path_of

log = logging.getLogger(__name__)

LEASE = Ref("coordination.k8s.io/v1", "Lease")
NAME = "hyperfed-agent"

LEASE_SECONDS = 15
WRITE_SECONDS = 10
"""How long the leader may write after it sent its last successful renewal."""
RENEW_SECONDS = 2
POLL_SECONDS = 1
_TRY_SECONDS = 5
_RELEASE_SECONDS = 2


class Election:
    def __init__(self, client: KubeClient, namespace: str, instance_name: str) -> None:
        """`instance_name` is the same for every agent that runs on one state folder."""
        self.leads = False
        """We took the Lease, and haven't seen it pass to another. It may have lapsed."""
        self.term = 0
        """Rises whenever we learn that another agent has, or has had, the Lease."""
        self.trouble = ""
        self.annotations: dict[str, str] = {}
        """The Lease's annotations."""
        self.handover_annotations: Callable[[], dict[str, str]] = dict
        """Returns the annotations to set with each renewal."""
        self.namespace = namespace
        self._client = client
        self._ref = LEASE.at(namespace, NAME)
        self._instance_name = instance_name
        self._me = f"{instance_name}_{secrets.token_hex(4)}"
        self._lease: Json | None = None
        self._seen: Json | None = None
        self._seen_at = 0.0
        self._writable_until = -math.inf
        self._changed = asyncio.Event()

    @property
    def writable_for(self) -> float:
        """For how many more seconds no other agent can lead, less a safety margin."""
        return max(self._writable_until - time.monotonic(), 0)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def next_trouble(self) -> None:
        """Wait for `trouble` to change."""
        known = self.trouble
        await self.until(lambda: self.trouble != known)

    async def run(self, check_member: Callable[[], Awaitable[None]]) -> None:
        checked = False
        while True:
            try:
                async with asyncio.timeout(_TRY_SECONDS):
                    if not checked:  # Or we would take the Lease of some other cluster's agent.
                        await check_member()
                        checked = True
                    await self._try()
                trouble = ""
            except (KubeError, TimeoutError) as error:
                self._lease = None
                why = str(error) or f"the API server gave no answer in {_TRY_SECONDS} s"
                trouble = f"can't use the {self._ref}: {why}"
                if isinstance(error, KubeError) and error.status == 404 and not self.leads:
                    raise ConfigError(f"{trouble}; check --lease-namespace") from None
            if trouble and not self.trouble:
                log.warning("%s", trouble)
            self.trouble = trouble
            self._changed.set()
            self._changed = asyncio.Event()
            await asyncio.sleep(RENEW_SECONDS if self.leads and not trouble else POLL_SECONDS)

    async def release(self) -> None:
        """Let a standby take over at once. Our writes must have stopped."""
        if not self.leads:
            return
        self._writable_until = -math.inf
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                while (lease := await self._read()) and _holder(lease["spec"]) == self._me:
                    if await self._write(lease, ""):
                        return
        except (KubeError, TimeoutError) as error:
            log.warning("can't release the %s: %s", self._ref, str(error) or "no answer")

    async def _try(self) -> None:
        if self._lease and await self._acquire(self._lease):
            return
        self._lease = None
        while self._is_free(lease := await self._read()) and not await self._acquire(lease):
            pass  # Someone wrote it in between.

    async def _read(self) -> Json | None:
        try:
            return {"spec": {}} | await self._client.get(path_of(self._ref))
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    def _is_free(self, lease: Json | None) -> bool:
        now = time.monotonic()
        # Deleting the Lease doesn't stop its holder, who gets its time to write it again.
        spec = lease["spec"] if lease else (self._seen or {}) | {"deleted": True}
        if spec != self._seen:
            self._seen, self._seen_at = spec, now
        holder = _holder(spec)
        if holder == self._me:
            return True
        if self.leads:
            log.warning("lost the %s to %s", self._ref, holder or "another agent")
            self.leads, self._writable_until = False, -math.inf
            self.handover_annotations = dict
            self.term += 1
            return False
        # The lock on the state folder proves that the last agent to use it is dead. One that shows
        # up later runs on a copy of the folder.
        if not self.term and holder.rpartition("_")[0] == self._instance_name:
            return True
        if not holder or now >= self._seen_at + (spec.get("leaseDurationSeconds") or LEASE_SECONDS):
            return True
        if not self.term:
            log.info("standing by, since %s holds the %s", holder, self._ref)
            self.term = 1
        return False

    async def _acquire(self, lease: Json | None) -> bool:
        sent = time.monotonic()
        if not (written := await self._write(lease, self._me)):
            return False
        if not self.leads:
            log.info("leading, as %s in the %s", self._me, self._ref)
        self.leads, self._writable_until = True, sent + WRITE_SECONDS
        self._lease, self._seen = written, written["spec"]
        self.annotations = ownership.annotations(written)
        return True

    async def _write(self, lease: Json | None, holder: str) -> Json | None:
        """Write the Lease. Returns None if another write came first."""
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        old = lease or {"metadata": {"name": NAME}, "spec": {}}
        spec = old["spec"] | {"renewTime": stamp, "leaseDurationSeconds": LEASE_SECONDS}
        if holder and holder != _holder(spec):
            spec |= {"acquireTime": stamp, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        annotations = ownership.annotations(old) | (
            self.handover_annotations() if self.leads else {}
        )
        new = old | {
            "metadata": old["metadata"] | {"annotations": annotations},
            "spec": spec | {"holderIdentity": holder},
        }
        try:
            if lease:
                return await self._client.replace(path_of(self._ref), new)
            return await self._client.create(path_of(self._ref.at(self._ref.namespace)), new)
        except KubeError as error:
            if error.status == 409 or (lease and error.status == 404):
                return None
            raise


def _holder(spec: Json) -> str:
    return spec.get("holderIdentity") or ""
