"""A leader's end of the gateways' streams: it listens to one for each cluster, the newest."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed.v1.leader_pb2 import ForwardRequest
from hyperfed_hub.model.reports import Report
from hyperfed_services.rpc import DuplicateError, SupersededError
from hyperfed_services.wire import agent_messages


class Listener(Protocol):
    def report(self, cluster: str, report: Report) -> None: ...
    def disconnect(self, cluster: str) -> None: ...


@dataclass(eq=False)
class Feed:
    cluster: str
    member_id: str
    opened: float
    """When the agent opened its stream, by this process's monotonic clock."""
    ended: asyncio.Future[HyperfedError] = field(default_factory=asyncio.Future)
    gateway: str = ""


class Intake:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._feeds: dict[str, Feed] = {}
        self._by_member: dict[str, Feed] = {}
        self._closed = False

    def feed_of(self, cluster: str) -> Feed | None:
        return self._feeds.get(cluster)

    def admit(self, feed: Feed) -> None:
        """Ages decide, not arrival: a new leader hears from the gateways in any order."""
        if self._closed:
            raise UnavailableError("this hub no longer leads")
        losers: list[tuple[Feed, HyperfedError]] = []
        rivals = self._feeds.get(feed.cluster), self._by_member.get(feed.member_id)
        for other in dict.fromkeys(filter(None, rivals)):
            older, newer = (other, feed) if other.opened <= feed.opened else (feed, other)
            if other.cluster == feed.cluster:
                text = f"another agent of {feed.cluster} has connected"
                losers.append((older, SupersededError(text)))
            else:
                text = f"this member is already connected as {older.cluster}"
                losers.append((newer, DuplicateError(text)))
        for loser, error in losers:
            if loser is feed:
                raise error
        for loser, error in losers:
            self.end(loser, error)
        self._feeds[feed.cluster] = feed
        if feed.member_id:
            self._by_member[feed.member_id] = feed

    def end(self, feed: Feed, error: HyperfedError) -> None:
        if self._feeds.get(feed.cluster) is feed:
            del self._feeds[feed.cluster]
            self._by_member.pop(feed.member_id, None)
            feed.ended.set_result(error)
            self._listener.disconnect(feed.cluster)

    def close(self) -> None:
        self._closed = True
        for feed in list(self._feeds.values()):
            self.end(feed, UnavailableError("this hub no longer leads"))

    async def take(self, feed: Feed, messages: AsyncIterator[ForwardRequest]) -> None:
        """Listen to an admitted feed. Raises whatever ends it."""
        reader = asyncio.create_task(self._read(feed, messages), name="intake")
        try:
            ends: list[asyncio.Future[Any]] = [reader, feed.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if feed.ended.done():
                raise feed.ended.result()
            reader.result()
        finally:
            self.end(feed, UnavailableError("the stream has ended"))
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(self, feed: Feed, messages: AsyncIterator[ForwardRequest]) -> None:
        report = Report()
        async for message in messages:
            if message.HasField("report") and not feed.ended.done():
                agent_messages.add_part(report, message.report)
                if not message.report.more:
                    self._listener.report(feed.cluster, report)
                    report = Report()
            del message  # A full report would stay in memory until the next one.
