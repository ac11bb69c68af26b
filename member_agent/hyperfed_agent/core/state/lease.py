"""Tracks the agent's lease from the hub, which heartbeats renew.

An attempt with a fence may run only for that many seconds after the last renewal. This is not the
Kubernetes Lease by which agents elect their leader.
"""

from collections import Counter

from hyperfed.v1.gateway_pb2 import Heartbeat
from hyperfed_agent.core.model import Attempt
from hyperfed_agent.core.workqueue import WorkQueue

HEARTBEAT_SECONDS = 5.0
UNKNOWN_SECONDS = 5.0
"""How long an agent that starts with no lease time gets to obtain one."""

_EAGER_SECONDS = 1.0
_FASTEST_SECONDS = 0.05
_SLOWEST_SECONDS = 60.0
_UNANSWERED_LIMIT = 1000


class Lease:
    def __init__(self, workqueue: WorkQueue) -> None:
        self._workqueue = workqueue
        self.renewed_at: float | None = None
        """When the last heartbeat that renewed it was sent."""
        self.started_at: float | None = None
        self.pause = HEARTBEAT_SECONDS
        """The interval between heartbeats that the hub asks for."""
        self._sequence = 0
        self._sent: dict[int, float] = {}
        self._waiting: dict[Attempt, None] = {}
        self._fences: dict[Attempt, float] = {}
        self._lengths: Counter[float] = Counter()

    def heartbeat(self, now: float) -> Heartbeat:
        self._sequence += 1
        self._sent[self._sequence] = now
        self._sent.pop(self._sequence - _UNANSWERED_LIMIT, None)
        return Heartbeat(sequence=self._sequence)

    def echoed(self, echo: Heartbeat) -> None:
        self.pause = min(_SLOWEST_SECONDS, max(HEARTBEAT_SECONDS, echo.pause_seconds))
        if echo.renews_lease and echo.sequence in self._sent:
            self.renew(self._sent[echo.sequence])

    def renew(self, since: float) -> None:
        if self.renewed_at is not None and since <= self.renewed_at:
            return
        # A first lease time may bring deadlines forward. Later ones only put them off.
        for key in self._fences if self.renewed_at is None else self._waiting:
            self._workqueue.touch(key)
        self.renewed_at, self._waiting = since, {}

    def track(self, key: Attempt, fence: float) -> None:
        """Record the fence that an attempt depends on, or 0 for none."""
        if before := self._fences.pop(key, 0):
            self._lengths[before] -= 1
            if not self._lengths[before]:
                del self._lengths[before]
        if fence:
            self._fences[key] = fence
            self._lengths[fence] += 1
        else:
            self._waiting.pop(key, None)

    @property
    def shortest(self) -> float | None:
        return min(self._lengths, default=None)

    @property
    def heartbeat_seconds(self) -> float:
        if self.shortest is None:
            return self.pause
        slowest = _EAGER_SECONDS if self._waiting or self.renewed_at is None else self.pause
        return max(min(self.shortest / 4, slowest), _FASTEST_SECONDS)

    def admits(self, key: Attempt, fence: float) -> bool:
        """Whether the attempt may be created now. If not, it is woken by the next renewal."""
        if fence and (self.renewed_at is None or self._workqueue.now >= self.renewed_at + fence):
            self._waiting[key] = None
            return False
        return True

    def is_slack(self, key: Attempt) -> bool:
        """Whether slow heartbeats let the lease age. If so, a renewal queues the attempt."""
        age = self._workqueue.now - (self.renewed_at or 0)
        if slack := self.pause > HEARTBEAT_SECONDS and age > HEARTBEAT_SECONDS:
            self._waiting[key] = None
        return slack

    def has_run_out(self, key: Attempt, fence: float) -> bool:
        """Whether the fence has expired. If not, the attempt is queued for when it might."""
        if self.renewed_at is not None:
            return self._workqueue.reached(key, self.renewed_at + fence)
        return self._workqueue.reached(key, (self.started_at or 0) + min(fence, UNKNOWN_SECONDS))
