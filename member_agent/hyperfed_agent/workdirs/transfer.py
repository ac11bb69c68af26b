"""Streams a cached bundle into a pod's init container, as `delivery.RECEIVE` asks for it."""

import asyncio
import gzip
import os
import secrets
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from hyperfed.bundles import delivery
from hyperfed.bundles.limits import CHUNK_BYTES
from hyperfed.kube import KubeClient, KubeError, PodExec, pod_exec
from hyperfed_agent.core.workdirs.work import Failure, Gravity, Transfer

_STALL_SECONDS = 60
_LONGEST_SECONDS = 900
_MOST_OUTPUT_BYTES = 64 << 10
"""The programs are the image's own, so nothing that they do may hold the agent for long."""
_KILLED = 137


async def transfer(client: KubeClient, work: Transfer, file: Path) -> Failure | None:
    """None means that the pod probably has its files. Only its status can tell for sure."""
    word = secrets.token_hex(8)
    command = ["sh", "-c", delivery.RECEIVE, "sh", work.bundle.digest, word]
    try:
        async with (
            asyncio.timeout(_LONGEST_SECONDS),
            asyncio.timeout(_STALL_SECONDS) as stall,
            pod_exec(
                client,
                work.bundle.namespace,
                work.pod,
                command,
                container=delivery.NAME,
                stdin=True,
            ) as process,
        ):
            return await Sender(process, file, word, stall).run()
    except TimeoutError:
        return Failure("the transfer has stalled")
    except KubeError as error:
        return _exec_failure(error)


def _exec_failure(error: KubeError) -> Failure:
    gravity = Gravity.LASTING if error.status == 403 else Gravity.PASSING
    return Failure(f"exec failed: {error.message}", gravity)


class Sender:
    """The agent's side of one run of the script."""

    def __init__(self, process: PodExec, file: Path, word: str, stall: asyncio.Timeout) -> None:
        self._process, self._file, self._word, self._stall = process, file, word, stall
        self._errors = b""

    async def run(self) -> Failure | None:
        failure: Failure | None
        try:
            async with asyncio.TaskGroup() as tasks:
                failure = await self._answer(tasks)
        except* (OSError, EOFError, zlib.error) as group:
            message = f"the agent can't read its cached copy: {group.exceptions[0]}"
            failure = Failure(message, doubts_file=True)
        return failure

    async def _answer(self, tasks: asyncio.TaskGroup) -> Failure | None:
        sending, confirmed = None, False
        try:
            async with aclosing(self._lines()) as lines:
                async for line in lines:
                    if line == "delivered":
                        return None
                    if line.startswith("lacks "):
                        tool = line.removeprefix("lacks ")
                        return Failure(f"its image has no {tool}", Gravity.FINAL)
                    if line in ("gzip", "plain") and not sending:
                        sending = tasks.create_task(self._send(compressed=line == "gzip"))
                    elif line == "unpacked" and sending:
                        await asyncio.wait([sending])
                        confirmed = await self._process.write(f"{self._word}\n".encode())
        except KubeError as error:
            return _exec_failure(error)
        finally:
            if sending:
                sending.cancel()
        # The container ends as soon as the files are there, and takes the script with it.
        return None if confirmed and self._process.exit_code in (None, _KILLED) else self._failure()

    async def _lines(self) -> AsyncGenerator[str]:
        rest, total = b"", 0
        async for stream, data in self._process.output():
            if stream == "stderr":
                self._errors += data
            else:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    yield line.decode(errors="replace")
            if (total := total + len(data)) > _MOST_OUTPUT_BYTES:
                return

    async def _send(self, *, compressed: bool) -> None:
        """An image without `gzip` gets the archive decompressed."""
        with self._file.open("rb") if compressed else gzip.open(self._file) as source:
            data = b"%d\n" % await asyncio.to_thread(source.seek, 0, os.SEEK_END)
            source.seek(0)
            while data and await self._process.write(data):
                self._stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                data = await asyncio.to_thread(source.read, CHUNK_BYTES)

    def _failure(self) -> Failure:
        lines = self._errors.decode(errors="replace").strip().splitlines()
        if full := next((line for line in lines if "No space left" in line), ""):
            return Failure(f"its node's disk is full: {full}", Gravity.LASTING)
        if lines:
            return Failure(f"unpacking failed: {lines[0]}", doubts_file=True)
        return Failure("the transfer broke off")
