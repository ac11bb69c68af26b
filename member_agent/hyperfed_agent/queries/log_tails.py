"""Reads the ends of containers' logs from the API server, within limits on memory and requests."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from hyperfed.kube import KubeClient, KubeError
from hyperfed.logs import SAVED_LINES
from hyperfed.shortening import shortened
from hyperfed.v1.inquiry_pb2 import SavedLog
from hyperfed_agent.queries.logs import log_path

MOST_HELD_BYTES = 64 << 20
"""Beyond this, a log is cut to `LEAST_BYTES`."""
LEAST_BYTES = 16 << 10
MOST_FOLLOWED = 512
OVERDUE_SECONDS = 1
"""Nothing waits for a node that has taken this long to begin an answer."""
_SHORT_LINE = 4 << 10
_READ_SECONDS = 10
_OPENING_ON_A_NODE = 4
_SILENT_SECONDS = 30
_UNFINISHED = "its last lines may be missing"


@dataclass(eq=False, slots=True)
class Tail:
    """The end of one container's log, from the decision to save it until the hub has it."""

    saved: SavedLog
    namespace: str
    node: str
    size: int
    running: bool
    gone: bool = False
    """Its pod has been deleted."""
    held: int = 0
    """The bytes that it takes."""
    urgent: bool = False
    """Its pod is being deleted."""
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    """Deleting its pod can no longer cut the read off, or there is no point in waiting."""
    deadline: asyncio.Timeout | None = None

    def pod_deleted(self) -> None:
        """The stream from a dead node never ends by itself."""
        self.gone = True
        if self.deadline and self.deadline.when() is None:
            self.deadline.reschedule(asyncio.get_running_loop().time() + _READ_SECONDS)


@dataclass(eq=False, slots=True)
class _Node:
    """The reads that wait for one node to begin its answer."""

    waiting: set[Tail] = field(default_factory=set)
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_OPENING_ON_A_NODE))
    overdue: bool = False

    def give_up(self) -> None:
        self.overdue = True
        for tail in self.waiting:
            tail.opened.set()


class TailReader:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self.held = self._followed = 0
        self._nodes: dict[str, _Node] = {}
        self._silent: dict[str, tuple[float, str]] = {}
        """The nodes that aren't asked for a while: until when, and why."""

    def release(self, tail: Tail) -> None:
        self.held, tail.held = self.held - tail.held, 0

    async def read(self, tail: Tail) -> None:
        """Fill in the text, or the trouble. A running container is followed until it ends."""
        saved, text = tail.saved, bytearray()
        follow = tail.running and self._followed < MOST_FOLLOWED
        self._followed += follow
        try:
            await self._read(tail, follow, text)
            if tail.running and not follow:
                saved.trouble = f"{_UNFINISHED}, since so many pods went at once"
        except (KubeError, TimeoutError) as error:
            saved.trouble = f"{_UNFINISHED}: {_why(error)}" if text else _why(error)
        finally:
            self._followed -= follow
        self._cut(tail, text)
        if text.count(b"\n") > SAVED_LINES:
            saved.cut = True
            text = text[-len(b"\n".join(text.split(b"\n")[-SAVED_LINES - 1 :])) :]
        saved.lines.text = bytes(text)

    async def _read(self, tail: Tail, follow: bool, text: bytearray) -> None:
        lines = tail.saved.lines
        # One line more than is saved shows whether any was cut.
        params = {"container": lines.container, "tailLines": str(SAVED_LINES + 1)}
        params |= {"timestamps": "true"} | ({"follow": "true"} if follow else {})
        stream = self._client.stream(log_path(tail.namespace, lines.pod), params)
        async with AsyncExitStack() as stack:
            async with self._turn(tail), asyncio.timeout(_READ_SECONDS):
                if tail.gone:  # Another pod may have its name by now.
                    raise KubeError(404, "NotFound", "")
                chunks = await stack.enter_async_context(stream)
            limit = None if follow and not tail.gone else _READ_SECONDS
            async with asyncio.timeout(limit) as tail.deadline:
                try:
                    async for chunk in chunks:
                        text += chunk
                        self._cut(tail, text)
                finally:
                    tail.deadline = None

    @asynccontextmanager
    async def _turn(self, tail: Tail) -> AsyncIterator[None]:
        """Wait until the node may be asked. The block lasts until its answer begins."""
        node = self._nodes.setdefault(tail.node, _Node())
        node.waiting.add(tail)
        if node.overdue:
            tail.opened.set()
        try:
            async with node.slots:
                until, why = self._silent.get(tail.node, (0, ""))
                if time.monotonic() < until:
                    raise KubeError(0, "Unreachable", why)
                self._silent.pop(tail.node, None)
                timer = asyncio.get_running_loop().call_later(OVERDUE_SECONDS, node.give_up)
                try:
                    yield
                    node.overdue = False
                except (KubeError, TimeoutError) as error:
                    if node.overdue and getattr(error, "status", 0) not in (400, 404):
                        self._silent[tail.node] = time.monotonic() + _SILENT_SECONDS, _why(error)
                    raise
                finally:
                    timer.cancel()
        finally:
            tail.opened.set()
            node.waiting.remove(tail)
            if not node.waiting:
                del self._nodes[tail.node]

    def _cut(self, tail: Tail, text: bytearray) -> None:
        most = tail.size if self.held < MOST_HELD_BYTES else min(tail.size, LEAST_BYTES)
        if (excess := len(text) - most) > 0:
            tail.saved.cut = True
            if next_line := text.find(b"\n", excess - 1, excess + _SHORT_LINE) + 1:
                del text[:next_line]
            else:  # A progress bar may be one line. Its end is kept, with its time.
                stamp = text[text.rfind(b"\n", 0, excess) + 1 :][:40].partition(b" ")[0] + b" "
                text[: excess + len(stamp)] = stamp
        self.held, tail.held = self.held + len(text) - tail.held, len(text)


def _why(error: KubeError | TimeoutError) -> str:
    if isinstance(error, TimeoutError):
        return f"its node gave no answer in {_READ_SECONDS} s"
    gone = "its pod was deleted before it could be read"
    return gone if error.status == 404 else shortened(error.message, 300)
