"""Forwards one agent's reports and heartbeats to whichever processes lead."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from hyperfed.errors import UnavailableError
from hyperfed.v1 import leader_pb2 as pb
from hyperfed.v1.gateway_pb2 import Report
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.gateway.report_cache import Backlog, ReportCache
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.pacing import give_way
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import RETRY_SECONDS
from hyperfed_services.store.listers import Listers

_ANSWER_SECONDS = 1
_MOST_UNFOLDED = 32
_CLUSTERS_AT_FULL_PACE = 50


class Relay:
    """A new leader gets a full report from the cache, so the agent notices no change."""

    def __init__(
        self,
        leaders: LeaderClient,
        listers: Listers,
        cluster: str,
        member_id: str,
        clock: Clock,
        gateway: str,
        replays: asyncio.Lock,
    ) -> None:
        """The relays that share `replays` take turns with their full reports."""
        self._clock = clock
        self._replays = replays
        self._leaders, self._listers = leaders, listers
        self._cluster, self._member_id, self._gateway = cluster, member_id, gateway
        self._opened = clock.monotonic()
        self._reports = ReportCache()
        self._unfolded: list[list[Report]] = []
        """A full report that waits for its turn, and those after it."""
        self._wakes = {role: asyncio.Event() for role in fmt.ROLES}
        self._accepted = asyncio.Event()

    def add(self, parts: list[Report]) -> None:
        if parts[0].full or self._unfolded:
            self._unfolded.append(parts)
        else:
            self._reports.add(parts)
        if len(self._unfolded) > _MOST_UNFOLDED or sum(p[0].full for p in self._unfolded) > 1:
            self._fold()
        for wake in self._wakes.values():
            wake.set()

    def _fold(self) -> None:
        while self._unfolded:
            self._reports.add(self._unfolded.pop(0))

    async def take_turn(self) -> None:
        """Queues long work across streams, so that the controller runs between the pieces."""
        async with self._replays:
            await give_way(self._clock)

    async def accepted(self) -> None:
        """Gives a leader the chance to refuse the stream before the agent gets any orders."""
        with suppress(TimeoutError):
            async with self._clock.timeout(_ANSWER_SECONDS if self._leaders.led else 0):
                await self._accepted.wait()

    async def heartbeat(self) -> bool:
        """Whether it renews the agent's lease."""
        request = pb.NoteHeartbeatRequest(cluster=self._cluster)
        try:
            call = self._leaders.call(fmt.CONTROLLER, "NoteHeartbeat", request, _ANSWER_SECONDS)
            return bool((await call).renews_lease)
        except UnavailableError:
            return False

    async def run(self, role: str) -> None:
        """Ends only by raising a leader's refusal of the stream."""
        while True:
            opening = pb.Opening(
                role=role,
                cluster=self._cluster,
                member_id=self._member_id,
                revision=self._listers.revision,
                gateway=self._gateway,
            )
            with suppress(UnavailableError):
                async with aclosing(self._messages(role)) as messages:
                    await self._leaders.forward(opening, self._opened, messages)
            crowd = max(len(self._listers.catalog.clusters) / _CLUSTERS_AT_FULL_PACE, 1)
            await self._clock.sleep(RETRY_SECONDS / 2 * random.uniform(1, crowd))

    async def _messages(self, role: str) -> AsyncGenerator[pb.ForwardRequest]:
        """Read only once the leader has accepted the stream."""
        self._accepted.set()
        backlog, wake = Backlog(only_children=role == fmt.AGGREGATOR), self._wakes[role]
        self._reports.backlogs.append(backlog)
        try:
            while True:
                if self._unfolded or (backlog.full and self._reports.begun):
                    await self.take_turn()
                    self._fold()
                wake.clear()
                for part in self._reports.drain(backlog):
                    yield pb.ForwardRequest(report=part)
                    del part  # A full report would stay in memory until the next one.
                await wake.wait()
        finally:
            self._reports.backlogs.remove(backlog)
