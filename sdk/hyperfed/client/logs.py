"""Gives the client its methods that read the logs of pods and of failed containers."""

import builtins
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Unpack

from hyperfed.client.log_reader import LogReader
from hyperfed.client.retries import RECONNECT_SECONDS, Caller, whole_number
from hyperfed.logs import Failure, LogBatch, LogLine, LogOptions
from hyperfed.resources import (
    Resource,
)
from hyperfed.v1 import (
    logs_pb2,
)


class LogCalls(Caller):
    async def logs(
        self, target: Resource | str, name: str = "", **options: Unpack[LogOptions]
    ) -> AsyncGenerator[LogLine]:
        """Yield what the pods of a workload or a flow print, in every cluster.

        With `follow` it ends with the job, and outlasts restarts of hub, agent and gang. If a
        cluster's lines are missing, it raises UnavailableError after giving the others.
        """
        async with aclosing(self.log_batches(target, name, **options)) as batches:
            async for batch in batches:
                for line in batch.lines:
                    yield line

    async def log_batches(
        self, target: Resource | str, name: str = "", **options: Unpack[LogOptions]
    ) -> AsyncGenerator[LogBatch]:
        """Like `logs`, with the lines as they arrive and the hub's notes between them."""
        if unknown := options.keys() - LogOptions.__annotations__.keys():
            raise TypeError(f"logs have no option {min(unknown)!r}")
        tail, index = options.get("tail"), options.get("index")
        choice = logs_pb2.LogChoice(
            task=options.get("task", ""),
            pod=options.get("pod", ""),
            container=options.get("container", ""),
            all_containers=options.get("all_containers", False),
            tail=None if tail is None else whole_number(tail, "tail"),
            since_seconds=whole_number(options.get("since", 0), "since"),
            follow=options.get("follow", False),
        )
        request = logs_pb2.LogsRequest(
            **self._target(target, name, options.get("namespace")),
            step=options.get("step", ""),
            index=None if index is None else whole_number(index, "index"),
            child=options.get("child", ""),
            attempt=whole_number(options.get("attempt", 0), "attempt"),
            previous=options.get("previous", False),
            choice=choice,
        )
        if choice.follow and isinstance(target, Resource):
            # With the UID, the hub needn't be reachable when the following begins.
            request.uid = target.metadata.uid
        patience = min(self._timeout, RECONNECT_SECONDS)
        async with aclosing(LogReader(self._connection, request).read(patience)) as batches:
            async for batch in batches:
                yield batch

    async def failures(
        self, target: Resource | str, name: str = "", *, namespace: str | None = None
    ) -> builtins.list[Failure]:
        """Return the failed containers that the hub has kept, earliest first."""
        request = logs_pb2.FailuresRequest(**self._target(target, name, namespace))
        return [Failure.of(told) for told in (await self._call("Failures", request)).failures]
