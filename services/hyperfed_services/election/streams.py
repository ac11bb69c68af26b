"""Receives agents' reports from the gateways, and keeps only each cluster's newest stream."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed.v1.leader_pb2 import ForwardRequest
from hyperfed_hub.model.reports import Report
from hyperfed_services.rpc import DuplicateError, SupersededError
from hyperfed_services.wire import agent_messages


class ReportSink(Protocol):
    def report(self, cluster: str, report: Report) -> None: ...
    def disconnect(self, cluster: str) -> None: ...


@dataclass(eq=False)
class ReportStream:
    cluster: str
    member_id: str
    opened: float
    """When the agent opened its stream, by this process's monotonic clock."""
    ended: asyncio.Future[HyperfedError] = field(default_factory=asyncio.Future)
    gateway: str = ""


class ReportStreams:
    def __init__(self, sink: ReportSink) -> None:
        self._sink = sink
        self._streams: dict[str, ReportStream] = {}
        self._by_member: dict[str, ReportStream] = {}
        self._closed = False

    def stream_of(self, cluster: str) -> ReportStream | None:
        return self._streams.get(cluster)

    def admit(self, stream: ReportStream) -> None:
        """Resolves rival streams by age, since a new leader hears from gateways in any order."""
        if self._closed:
            raise UnavailableError("this hub no longer leads")
        losers: list[tuple[ReportStream, HyperfedError]] = []
        rivals = self._streams.get(stream.cluster), self._by_member.get(stream.member_id)
        for other in dict.fromkeys(filter(None, rivals)):
            older, newer = (other, stream) if other.opened <= stream.opened else (stream, other)
            if other.cluster == stream.cluster:
                text = f"another agent of {stream.cluster} has connected"
                losers.append((older, SupersededError(text)))
            else:
                text = f"this member is already connected as {older.cluster}"
                losers.append((newer, DuplicateError(text)))
        for loser, error in losers:
            if loser is stream:
                raise error
        for loser, error in losers:
            self.end(loser, error)
        self._streams[stream.cluster] = stream
        if stream.member_id:
            self._by_member[stream.member_id] = stream

    def end(self, stream: ReportStream, error: HyperfedError) -> None:
        if self._streams.get(stream.cluster) is stream:
            del self._streams[stream.cluster]
            self._by_member.pop(stream.member_id, None)
            stream.ended.set_result(error)
            self._sink.disconnect(stream.cluster)

    def close(self) -> None:
        self._closed = True
        for stream in list(self._streams.values()):
            self.end(stream, UnavailableError("this hub no longer leads"))

    async def take(self, stream: ReportStream, messages: AsyncIterator[ForwardRequest]) -> None:
        """Reads an admitted stream, and raises the error that ends it."""
        reader = asyncio.create_task(self._read(stream, messages), name="report-stream")
        try:
            ends: list[asyncio.Future[Any]] = [reader, stream.ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if stream.ended.done():
                raise stream.ended.result()
            reader.result()
        finally:
            self.end(stream, UnavailableError("the stream has ended"))
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(self, stream: ReportStream, messages: AsyncIterator[ForwardRequest]) -> None:
        report = Report()
        async for message in messages:
            if message.HasField("report") and not stream.ended.done():
                agent_messages.add_part(report, message.report)
                if not message.report.more:
                    self._sink.report(stream.cluster, report)
                    report = Report()
            del message  # A full report would stay in memory until the next one.
