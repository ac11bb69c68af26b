"""Asks the controller about GPUs and networks, and shares each answer among all open pages."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import orjson
from cachetools import LRUCache

from hyperfed.errors import UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.v1 import leader_pb2
from hyperfed.v1.inventory_pb2 import GetNetworkRequest
from hyperfed_services.dashboard import rows
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt

T = TypeVar("T")

_ANSWER_SECONDS = 5
_LEAST_REST, _MOST_REST = 1, 10
_REST_PER_SECOND = 20
_NETWORKS_KEPT = 64


class FleetGpus(NamedTuple):
    by_type: list[Json]
    by_cluster: dict[str, list[Json]]


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T | None = None
    trouble: str = ""
    """Why the value is old or missing, if it is."""
    counted_at: float | None = None
    """The time of an old value."""

    @property
    def staleness(self) -> Json:
        return {"trouble": self.trouble, "countedAt": self.counted_at}


class _Shared(Generic[T]):
    """The latest answer to one question. The longer it took, the longer it is used."""

    def __init__(self, ask: Callable[[], Awaitable[T]], clock: Clock) -> None:
        self._ask, self._clock, self._lock = ask, clock, asyncio.Lock()
        self._answer: Answer[T] = Answer()
        self._answered_at: float | None = None
        self._until = float("-inf")

    async def get(self) -> Answer[T]:
        async with self._lock:
            if (began := self._clock.monotonic()) >= self._until:
                try:
                    self._answer, self._answered_at = Answer(await self._ask()), self._clock.now()
                    rest = min((self._clock.monotonic() - began) * _REST_PER_SECOND, _MOST_REST)
                except UnavailableError as error:
                    self._answer = Answer(self._answer.value, str(error), self._answered_at)
                    rest = 0
                self._until = self._clock.monotonic() + max(rest, _LEAST_REST)
        return self._answer


class Hardware:
    def __init__(self, leaders: LeaderClient, clock: Clock) -> None:
        self._leaders, self._clock = leaders, clock
        self._gpus = _Shared(self._count_gpus, clock)
        self._networks = LRUCache[str, _Shared[orjson.Fragment]](_NETWORKS_KEPT)

    async def gpus(self) -> Answer[FleetGpus]:
        return await self._gpus.get()

    async def network(self, cluster: str) -> Answer[orjson.Fragment]:
        if cluster not in self._networks:
            self._networks[cluster] = _Shared(partial(self._read_network, cluster), self._clock)
        return await self._networks[cluster].get()

    async def _count_gpus(self) -> FleetGpus:
        question = leader_pb2.CountGpusRequest()
        answer = await self._leaders.call(fmt.CONTROLLER, "CountGpus", question, _ANSWER_SECONDS)
        counts = [rows.gpu_row(orjson.loads(item)) for item in answer.response.items]
        by_cluster: dict[str, list[Json]] = {}
        for count in counts:
            by_cluster.setdefault(count["cluster"], []).append(count)
        return FleetGpus(rows.gpu_totals(counts), by_cluster)

    async def _read_network(self, cluster: str) -> orjson.Fragment:
        question = leader_pb2.ReadNetworkRequest(request=GetNetworkRequest(cluster=cluster))
        answer = await self._leaders.call(fmt.CONTROLLER, "ReadNetwork", question, _ANSWER_SECONDS)
        return orjson.Fragment(answer.response.network)
