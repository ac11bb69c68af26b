"""Saves the last log lines of a container that fails, before its pod is deleted."""

import asyncio
import time
from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from hyperfed.kube import KubeClient, KubeError
from hyperfed.logs.excerpts import torchrun_report_start
from hyperfed.logs.lines import Lines
from hyperfed.shortening import shortened
from hyperfed.v1.inquiry_pb2 import Answer, FailureAnswer, FailuresQuestion
from hyperfed.v1.logs_pb2 import Failure
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.model import Attempt, Exit, Pod
from hyperfed_agent.queries.logs import heading, log_path

KEPT_LINES = 100
KEPT_BYTES = 8 << 10
_READ_LINES = 300
"""With room for torchrun's closing report, which has a paragraph for each rank."""
_PER_ATTEMPT = 4
"""When a gang fails, its first few failures show why."""
_MOST_ATTEMPTS = 256
_READ_SECONDS = 10
_AT_ONCE = 16


class FailureLog:
    """Keeps recent failures in memory, since the hub may be down. The hub ignores repeats."""

    def __init__(self, core: Core, client: KubeClient) -> None:
        self._core, self._client = core, client
        self._known: dict[Attempt, dict[tuple[str, str, int], FailureAnswer | None]] = {}
        self._reads: dict[asyncio.Task[None], str] = {}
        """The log reads under way, each with its namespace."""
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._listeners: list[asyncio.Event] = []

    def pod_changed(self, pod: Pod | None) -> None:
        if not (pod and pod.exits and (found := self._core.attempt_of_pod(pod))):
            return
        attempt, namespace, pod = found
        known = self._known.setdefault(attempt, {})
        if len(self._known) > _MOST_ATTEMPTS:
            del self._known[next(iter(self._known))]
        for end in pod.exits:
            if (key := (pod.instance, end.container, end.restarts)) in known:
                continue
            if len(known) < _PER_ATTEMPT:
                known[key] = None
                task = asyncio.create_task(self._save(attempt, namespace, pod, end), name="failure")
                self._reads[task] = namespace
                task.add_done_callback(self._reads.pop)

    async def settle(self, namespace: str) -> None:
        """Wait for the namespace's log reads, so that a deletion doesn't cut them off."""
        if reads := [task for task, home in self._reads.items() if home == namespace]:
            await asyncio.wait(reads)

    async def run(self) -> None:
        """Wait until cancelled, and then cancel the log reads."""
        try:
            await asyncio.Future()
        finally:
            for task in self._reads:
                task.cancel()

    async def answer(self, _: FailuresQuestion) -> AsyncGenerator[Answer]:
        changed, sent = asyncio.Event(), set[tuple[str, str, int]]()
        self._listeners.append(changed)
        try:
            while True:
                changed.clear()
                saved = {k: f for known in self._known.values() for k, f in known.items() if f}
                for key, failure in saved.items():
                    if key not in sent:
                        yield Answer(failure=failure)
                sent = set(saved)
                await changed.wait()
        finally:
            self._listeners.remove(changed)

    async def _save(self, attempt: Attempt, namespace: str, pod: Pod, end: Exit) -> None:
        failure = Failure(
            lines=heading(pod, end.container),
            node=pod.node,
            exit_code=end.code,
            reason=end.reason,
            restarts=end.restarts,
            finished_at=end.at or time.time() // 1,
            seen_at=time.time(),
        )
        log = b""
        try:
            async with self._slots, asyncio.timeout(_READ_SECONDS):
                log = await self._read(namespace, pod, end)
        except KubeError as error:
            gone = "its pod was deleted before they could be read"
            failure.trouble = gone if error.status == 404 else shortened(error.message, 300)
        except TimeoutError:
            failure.trouble = f"its node gave no answer in {_READ_SECONDS} s"
        if not log and end.message:
            stamp = f"{datetime.fromtimestamp(failure.finished_at, UTC):%Y-%m-%dT%H:%M:%S}Z"
            log = "".join(f"{stamp} {line}\n" for line in end.message.splitlines()).encode()
            failure.trouble = ""
        failure.lines.text = last_lines(log)
        if (known := self._known.get(attempt)) is not None:
            answer = FailureAnswer(id=attempt.to_proto(), failure=failure)
            known[pod.instance, end.container, end.restarts] = answer
        for listener in self._listeners:
            listener.set()

    async def _read(self, namespace: str, pod: Pod, end: Exit) -> bytes:
        params = {"container": end.container, "timestamps": "true", "tailLines": str(_READ_LINES)}
        params |= {"previous": "true"} if end.past else {}
        return await self._client.tail(log_path(namespace, pod.name), params)


def last_lines(log: bytes) -> bytes:
    lines = Lines()
    whole = (lines.feed(log) + lines.finish()).split(b"\n")[:-1]
    if len(whole) > KEPT_LINES or sum(map(len, whole)) + len(whole) > KEPT_BYTES:
        # The report would push out the script's own error.
        texts = [line.partition(b" ")[2].decode(errors="replace") for line in whole]
        whole = whole[: torchrun_report_start(texts)] or whole
    text = b"".join(line + b"\n" for line in whole[-KEPT_LINES:])
    if len(text) <= KEPT_BYTES:
        return text
    cut = len(text) - KEPT_BYTES + 40
    stamp = text[text.rfind(b"\n", 0, cut) + 1 :].partition(b" ")[0]
    # Whole lines, unless the last alone is too long.
    return text[cut:].partition(b"\n")[2] or stamp + b" " + text[cut:]
