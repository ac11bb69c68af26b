"""Queues the attempts and dependencies that need reconciling, and runs their actions.

Like a controller's work queue, it merges repeated keys and has timers. It also limits how many
actions run at once, in separate lanes for writes, background reads and probes.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from hyperfed.backoff import doubling
from hyperfed_agent.core.model import Attempt, Ref
from hyperfed_agent.core.requests import Action, Reply, Request

Subject = Attempt | Ref

WRITERS = 16
READERS = 2
PROBERS = 8
READS_A_SECOND = 5
READS_AT_ONCE = 10
"""Reads are limited since each searches a namespace's events, and hundreds of jobs may wait."""
_YIELD_SECONDS = 1
"""Reads are this far apart while the agent is writing, or jobs change in a burst."""
_BURST_CHANGES = 10
"""This many job changes within _YIELD_SECONDS are a burst."""


class Call(NamedTuple):
    """A request to carry out. Its reply is handed back with `lock`."""

    lock: Hashable
    request: Request


@dataclass(slots=True)
class Retry:
    failures: int = 0
    due: float = 0.0

    def later(self, now: float, first: float = 0.5, limit: float = 30) -> None:
        self.failures += 1
        self.due = now + doubling(self.failures, first, limit)


@dataclass(slots=True)
class _Lane:
    free: int
    gap: float = 0.0
    """The time that each action uses up. Up to `credit` may be used in advance."""
    credit: float = 0.0
    yields_to: "_Lane | None" = None
    used_until: float = -math.inf
    last_start: float = -math.inf
    queue: OrderedDict[Subject, None] = field(default_factory=OrderedDict)

    @property
    def opens_at(self) -> float:
        if not self.free:
            return math.inf
        if not self.yields_to:
            return -math.inf
        yielded = min(self.yields_to.last_start, self.last_start) + _YIELD_SECONDS
        return max(self.used_until - self.credit, yielded)


class _Running(NamedTuple):
    action: Action[None]
    lane: _Lane
    waiting: dict[Subject, None]


class WorkQueue:
    def __init__(self) -> None:
        self.now = 0.0
        self._children: OrderedDict[Attempt, None] = OrderedDict()
        self._dependencies: OrderedDict[Ref, None] = OrderedDict()
        self._timers: list[tuple[float, int, Subject]] = []
        self._due: dict[Subject, float] = {}
        self._serial = itertools.count()
        self._writes = _Lane(WRITERS)
        gap = 1 / READS_A_SECOND
        self._reads = _Lane(READERS, gap, (READS_AT_ONCE - 1) * gap, self._writes)
        self._probes = _Lane(PROBERS)
        self._changes = deque[float](maxlen=_BURST_CHANGES)
        self._turn: Subject | None = None
        self._running: dict[Hashable, _Running] = {}
        self._calls: list[Call] = []

    def touch(self, subject: Subject) -> None:
        """Queue the subject to be reconciled."""
        if isinstance(subject, Attempt):
            self._children[subject] = None
        else:
            self._dependencies[subject] = None

    def job_changed(self) -> None:
        changes = self._changes
        changes.append(self.now)
        if len(changes) == _BURST_CHANGES and self.now - changes[0] < _YIELD_SECONDS:
            self._writes.last_start = self.now

    def reached(self, subject: Subject, when: float) -> bool:
        """Whether the time has come. If not, the subject is queued when it does."""
        if when <= self.now:
            return True
        if when < self._due.get(subject, float("inf")):
            self._due[subject] = when
            heapq.heappush(self._timers, (when, next(self._serial), subject))
        return False

    @property
    def wake_at(self) -> float | None:
        timer = self._timers[0][0] if self._timers else math.inf
        first = min(timer, self._reads.opens_at if self._reads.queue else math.inf)
        return None if first == math.inf else first

    def pop(self) -> Subject | None:
        while self._timers and self._timers[0][0] <= self.now:
            when, _, subject = heapq.heappop(self._timers)
            if self._due.get(subject) == when:
                del self._due[subject]
                self.touch(subject)
        self._turn = None
        # Children go first, since they say which dependencies are still in use.
        if self._children:
            return self._children.popitem(last=False)[0]
        if self._dependencies:
            return self._dependencies.popitem(last=False)[0]
        for lane in (self._writes, self._reads, self._probes):
            if lane.queue and lane.opens_at <= self.now:
                self._turn = lane.queue.popitem(last=False)[0]
                break
        return self._turn

    def start(self, subject: Subject, target: Ref, action: Action[None]) -> None:
        """Start an action now, or drop it and queue the subject again when one could start.

        So no action runs on a decision that went stale in a queue, and no two share a target.
        """
        self._start(subject, target, action, self._writes)

    def start_reading(self, subject: Subject, action: Action[None], urgent: bool = False) -> None:
        """Like `start`, for a background read that must not delay the writes."""
        queued = subject in self._reads.queue
        self._start(subject, ("read", subject), action, self._reads)
        if urgent and not queued and subject in self._reads.queue:
            self._reads.queue.move_to_end(subject, last=False)

    def start_probing(self, subject: Subject, action: Action[None]) -> None:
        """Like `start`, for an action that waits for pods, which may never answer."""
        self._start(subject, ("probe", subject), action, self._probes)

    def busy(self, subject: Subject, lock: Hashable) -> bool:
        """Whether an action holds the lock. If so, the subject is queued when it ends."""
        if running := self._running.get(lock):
            running.waiting[subject] = None
        return running is not None

    def _start(self, subject: Subject, lock: Hashable, action: Action[None], lane: _Lane) -> None:
        if self.busy(subject, lock):
            return
        if lane.opens_at > self.now or (lane.queue and subject != self._turn):
            lane.queue[subject] = None
        else:
            lane.free -= 1
            lane.last_start = self.now
            lane.used_until = max(lane.used_until, self.now) + lane.gap
            self._running[lock] = _Running(action, lane, {subject: None})
            self.resume(lock, None)

    def resume(self, lock: Hashable, reply: Reply | None) -> None:
        action, lane, waiting = self._running[lock]
        try:
            self._calls.append(Call(lock, action.send(reply) if reply else next(action)))
        except StopIteration:
            del self._running[lock]
            lane.free += 1
            for subject in waiting:
                self.touch(subject)

    def subject_of(self, lock: Hashable) -> Subject:
        """The subject for which the action that holds the lock was started."""
        return next(iter(self._running[lock].waiting))

    def take_calls(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return calls
