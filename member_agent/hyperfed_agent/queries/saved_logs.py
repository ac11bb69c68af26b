"""Saves the ends of containers' logs when their pods end or go, and hands them to the hub.

A pod that has ended stays on its node, so its read can wait. One that is being deleted is read at
once, and followed through its grace period. Logs are held in memory until the hub has stored them.
"""

import asyncio
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field

from hyperfed.kube import KubeClient
from hyperfed.logs import SAVED_BYTES
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed.v1.logs_pb2 import LogOrigin
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.model import Attempt, Container, Pod
from hyperfed_agent.queries.log_tails import MOST_HELD_BYTES, Tail, TailReader
from hyperfed_agent.queries.logs import heading, in_order

MOST_SAVED = {pb.SavedLog.RANK_FAILED: 8, pb.SavedLog.RANK_OTHER: 64}
"""How many of an attempt's containers are saved, beside those of each task's first pod."""
_MOST_TASKS = 8
_SHARED_BYTES = 8 << 20
"""What the other containers of an attempt share."""
_URGENT_PAUSE, _PAUSE = 0.001, 0.005
"""The seconds between the starts of two reads."""
_BATCH_BYTES, _BATCH_LOGS, _BATCH_SECONDS = 1 << 20, 500, 0.2
_BYTES_PER_SECOND = 4 << 20
_MOST_UNSENT = 20_000
_CAUGHT_UP = 100
"""How many of the jobs that ended last a new agent reads, since it can't know what the hub has."""
_SWEEP_SECONDS = 60
_LOOK_SECONDS = 0.05


@dataclass(slots=True)
class _Choice:
    """Which of one attempt's containers have been chosen."""

    name: str
    array_task: str
    firsts: frozenset[str] = frozenset()
    pods: int = 0
    sources: set[str] = field(default_factory=set)
    counts: Counter[int] = field(default_factory=Counter)
    withdrawn: bool = False

    def look(self, pods: Sequence[Pod]) -> None:
        firsts = {pod.task: pod.name for pod in reversed(in_order(pods))}
        self.firsts = frozenset(sorted(firsts.values())[:_MOST_TASKS])
        self.pods = sum(any(c.began for c in pod.containers) for pod in pods)

    def rank(self, pod: Pod, container: Container) -> pb.SavedLog.Rank.ValueType:
        failed = pb.SavedLog.RANK_FAILED
        exited = any(end.container == container.name and not end.past for end in pod.exits)
        if exited and self.counts[failed] < MOST_SAVED[failed]:
            return failed
        first = pod.name in self.firsts and container.default
        return pb.SavedLog.RANK_FIRST if first else pb.SavedLog.RANK_OTHER


class LogSaver:
    def __init__(self, core: Core, client: KubeClient) -> None:
        self._core, self._reader = core, TailReader(client)
        self._declined = False
        self._choices: dict[Attempt, _Choice] = {}
        self._of_pod: dict[str, list[Tail]] = {}
        """What the hub has yet to store, by its pod's UID."""
        self._urgent, self._unread = deque[Tail](), dict[Tail, None]()
        self._unsent: dict[Tail, None] = {}
        self._queued, self._read = asyncio.Event(), asyncio.Event()
        self._receipt, self._batch, self._next_batch_at = "", list[Tail](), 0.0

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.instance == old.instance):
            for tail in self._of_pod.get(old.instance, ()):
                tail.pod_deleted()
        going = new and new.state == "terminating"
        ended = new and new.state in ("succeeded", "failed") and self._core.synced
        if new and (going or ended) and (found := self._core.attempt_of_pod(new)):
            attempt, namespace, pod = found
            self._save(attempt, namespace, [pod], urgent=bool(going))

    async def before_deleting(self, attempt: Attempt, pod: str = "") -> None:
        """Return once the attempt's pods, or the one named, can go without loss of their logs."""
        view = self._core.view_of(attempt)
        pods = [each for each in in_order(view.pods) if pod in ("", each.name)]
        if (choice := self._choices.get(attempt)) and not (pod or view.ended or choice.withdrawn):
            # Pods that came and went over a long run don't take the place of the present ones.
            choice.counts.clear()
            choice.look(view.pods)
        self._save(attempt, view.namespace, pods, urgent=True)
        if choice := self._choices.get(attempt):
            choice.withdrawn |= not pod
        for tail in [tail for each in pods for tail in self._of_pod.get(each.instance, ())]:
            await tail.opened.wait()

    def _choice(self, attempt: Attempt) -> _Choice:
        if attempt not in self._choices:
            view = self._core.view_of(attempt)
            self._choices[attempt] = _Choice(view.name, view.array_task)
            self._choices[attempt].look(view.pods)
        return self._choices[attempt]

    def _save(self, attempt: Attempt, namespace: str, pods: Iterable[Pod], *, urgent: bool) -> None:
        began = [(pod, each) for pod in pods for each in pod.containers if each.began]
        if self._declined or not began:
            return
        choice = self._choice(attempt)
        # Sidecars and init containers get what the default containers leave.
        for pod, container in sorted(began, key=lambda pair: not pair[1].default):
            if tail := _chosen(choice, attempt, namespace, pod, container):
                self._of_pod.setdefault(pod.instance, []).append(tail)
                self._unread[tail] = None
        for instance in dict.fromkeys(pod.instance for pod, _ in began) if urgent else ():
            for tail in self._of_pod.get(instance, ()):
                if not tail.urgent:
                    tail.urgent = True
                    self._urgent.append(tail)
        self._queued.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._look_after_attempts(), name="saved attempts")
            while True:
                self._queued.clear()
                if tail := self._next_unread():
                    tasks.create_task(self._read_one(tail), name="saved log")
                    await asyncio.sleep(_URGENT_PAUSE if tail.urgent else _PAUSE)
                else:
                    await self._queued.wait()

    def _next_unread(self) -> Tail | None:
        while self._urgent and self._urgent[0] not in self._unread:
            self._urgent.popleft()
        # While the hub is away, the logs of pods that have ended can wait on their nodes.
        full = self._reader.held > MOST_HELD_BYTES / 2 or len(self._unsent) > _MOST_UNSENT / 2
        if tail := next(iter(self._urgent or (() if full else self._unread)), None):
            del self._unread[tail]
        return tail

    async def _read_one(self, tail: Tail) -> None:
        await self._reader.read(tail)
        self._unsent[tail] = None
        self._read.set()
        while self._unsent and (
            self._declined
            or len(self._unsent) > _MOST_UNSENT
            or self._reader.held > 1.5 * MOST_HELD_BYTES
        ):
            self._forget(next(iter(self._unsent)))

    def _forget(self, tail: Tail) -> None:
        self._unsent.pop(tail, None)
        self._reader.release(tail)
        instance = tail.saved.lines.source.partition("/")[0]
        if rest := [each for each in self._of_pod.pop(instance, ()) if each is not tail]:
            self._of_pod[instance] = rest
        self._queued.set()

    async def _look_after_attempts(self) -> None:
        while not self._core.synced:
            await asyncio.sleep(_LOOK_SECONDS)
        for attempt in self._core.last_ended(_CAUGHT_UP):
            view = self._core.view_of(attempt)
            ended = (pod for pod in in_order(view.pods) if pod.state in ("succeeded", "failed"))
            self._save(attempt, view.namespace, ended, urgent=False)
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for attempt in [each for each in self._choices if not self._core.view_of(each).pods]:
                del self._choices[attempt]

    async def answer(self, question: pb.SavedLogsQuestion) -> AsyncGenerator[pb.Answer]:
        self._declined = question.declined
        stored = self._batch if question.receipt == self._receipt else ()
        for tail in list(self._unsent if question.declined else stored):
            self._forget(tail)
        self._batch = []
        if question.declined:
            return
        while not self._unsent:
            self._read.clear()
            await self._read.wait()
        await asyncio.sleep(self._next_batch_at - time.monotonic())
        batch, size = list[Tail](), 0
        for tail in self._unsent:
            batch.append(tail)
            if (size := size + tail.held) >= _BATCH_BYTES or len(batch) == _BATCH_LOGS:
                break
        self._receipt, self._batch = secrets.token_urlsafe(9), batch
        self._next_batch_at = time.monotonic() + max(size / _BYTES_PER_SECOND, _BATCH_SECONDS)
        logs = [tail.saved for tail in batch]
        yield pb.Answer(saved_logs=pb.SavedLogsAnswer(logs=logs, receipt=self._receipt))

    async def await_stored(self, question: pb.AwaitLogsQuestion) -> AsyncGenerator[pb.Answer]:
        """The hub gives up by itself, and so cancels this."""
        awaited = [
            (instance, tail)
            for instance, tails in self._of_pod.items()
            for tail in tails
            if (tail.gone or (tail.urgent and not tail.running) or tail in self._unsent)
            and (
                question.uid == tail.saved.id.workload_uid or question.uid in tail.saved.array_task
            )
        ]
        while any(tail in self._of_pod.get(instance, ()) for instance, tail in awaited):
            await asyncio.sleep(_LOOK_SECONDS)
        yield pb.Answer()


def _chosen(
    choice: _Choice, attempt: Attempt, namespace: str, pod: Pod, container: Container
) -> Tail | None:
    lines, rank = heading(pod, container.name), choice.rank(pod, container)
    if lines.source in choice.sources or choice.counts[rank] == MOST_SAVED.get(rank):
        return None
    choice.sources.add(lines.source)
    choice.counts[rank] += 1
    size = SAVED_BYTES
    if rank == pb.SavedLog.RANK_OTHER:
        others = min(max(choice.pods * len(pod.containers), choice.counts[rank]), MOST_SAVED[rank])
        size = min(size, _SHARED_BYTES // others)
    saved = pb.SavedLog(
        id=attempt.to_proto(),
        origin=LogOrigin(child=choice.name),
        array_task=choice.array_task,
        lines=lines,
        rank=rank,
        default_container=container.default,
        pods=choice.pods,
    )
    return Tail(saved, namespace, pod.node, size, container.running)
