"""Decides which pods get their bundle next, and says why the others wait.

A pod's spec names its bundle, and its status tells whether it still waits. So a new agent needs no
record of earlier transfers, and the outcome of one only decides when to try again.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hyperfed.bundles import delivery
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Attempt, Cause, Pod, cause
from hyperfed_agent.core.outbox import Outbox
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods
from hyperfed_agent.core.workdirs.cache import Cache, Demand, Entry
from hyperfed_agent.core.workdirs.work import (
    Bundle,
    Failure,
    Gravity,
    Stop,
    Transfer,
    Tries,
    Work,
)

TRANSFERS = 12
TRANSFERS_OF_A_BUNDLE = 8
"""The rest stay free, so that a small job needn't wait for a large one's transfers to end."""
QUIET_SECONDS = 2
"""A wait that is shorter than this isn't reported."""
CONFIRM_SECONDS = 10
"""How long a pod's status gets to show that a transfer has worked, before it is repeated."""

_REASONS = {Gravity.LASTING: delivery.UNDELIVERED, Gravity.FINAL: delivery.UNSUITED_IMAGE}
_NO_SHELL = Failure("its image has no sh", Gravity.FINAL)


@dataclass(slots=True)
class _Need:
    """What one attempt needs of its bundle."""

    bundle: Bundle
    demand: Demand = Demand.COMING
    waiting: dict[Transfer, Tries] = field(default_factory=dict)
    since: float = 0.0
    """When its pods began to wait."""
    turn: int = 0
    """The number of the last transfer that it was given."""


class Deliveries:
    def __init__(self, index: AttemptIndex, outbox: Outbox) -> None:
        self._index, self._outbox, self._workqueue = index, outbox, index.workqueue
        self._cache = Cache()
        self._needs: dict[Attempt, _Need] = {}
        self._running: dict[Transfer, None] = {}
        self._turns = 0
        self.wake_at = math.inf

    def found(self, sizes: Mapping[Bundle, int]) -> None:
        """Take over the files that an earlier agent left in the cache, whole or not."""
        self._cache.entries |= {bundle: Entry(size) for bundle, size in sizes.items()}
        self.wake_at = -math.inf

    def downloaded(self, bundle: Bundle, size: int, failure: Failure | None, now: float) -> None:
        if failure and not self._index.in_touch:
            failure = failure._replace(forgiven=True)
        self._cache.downloaded(bundle, size, failure, now)
        self.wake_at = -math.inf
        for key in (key for key, need in self._needs.items() if need.bundle == bundle):
            self._workqueue.touch(key)

    def transferred(self, transfer: Transfer, failure: Failure | None, now: float) -> None:
        del self._running[transfer]
        self.wake_at = -math.inf
        self._workqueue.touch(transfer.attempt)
        waiting = self._needs[transfer.attempt].waiting
        if not failure:
            waiting[transfer] = Tries(due=now + CONFIRM_SECONDS)
            return
        # While the API server is down, no other failure can be told from that.
        waiting[transfer].failed(failure._replace(forgiven=bool(self._outbox.member.trouble)), now)
        if failure.doubts_file:
            self._cache.entries[transfer.bundle].whole = False

    def reconcile(self, child: Child, job_pods: JobPods) -> dict[str, Cause]:
        """Note what the attempt needs. Returns why, for each pod that can't get its files."""
        child.workdir_error = child.workdir_wait = None
        if not (job_pods.undelivered or child.key in self._needs):
            return {}
        self.wake_at = -math.inf
        pods = job_pods.undelivered.values()
        failures = {pod.name: _NO_SHELL for pod in pods if pod.workdir and pod.workdir.lacks_shell}
        if need := self._follow(child, [pod for pod in pods if pod.name not in failures]):
            download = self._cache.entries.get(need.bundle) or Entry()
            for transfer, tries in need.waiting.items():
                if failure := tries.failure or download.tries.failure:
                    failures[transfer.pod] = failure
            due = need.since + QUIET_SECONDS
            if need.waiting and self._workqueue.reached(child.key, due):
                child.workdir_wait = _why_waiting(len(need.waiting), download, failures)
        grave = {name: failure for name, failure in failures.items() if failure.gravity}
        faults = {name: _fault(name, failure) for name, failure in grave.items()}
        if grave:
            child.workdir_error = faults[min(grave, key=lambda name: (-grave[name].gravity, name))]
        return {name: why for name, why in faults.items() if job_pods.pods[name].bound}

    def _follow(self, child: Child, pods: list[Pod]) -> _Need | None:
        record = child.record
        if not child.lives or record.ended or record.fenced or child.intent == pb.INTENT_REMOVE:
            self._needs.pop(child.key, None)
            return None
        wanted = [
            (Bundle(record.ref.namespace, pod.workdir.digest), pod, pod.workdir.waits)
            for pod in pods
            if pod.workdir and pod.state in ("pending", "running")
        ]
        if wanted and child.key not in self._needs:
            self._needs[child.key] = _Need(wanted[0][0])
        if not (need := self._needs.get(child.key)):
            return None
        if not need.waiting:
            need.since = self._workqueue.now
        transfers = (
            Transfer(bundle, child.key, pod.name, pod.instance)
            for bundle, pod, waits in wanted
            if waits and bundle == need.bundle
        )
        need.waiting = {each: need.waiting.get(each) or Tries() for each in transfers}
        later = Demand.COMING if wanted else Demand.DELIVERED
        need.demand = Demand.WAITING if need.waiting else later
        return need

    def take_work(self, now: float) -> list[Work]:
        if now < self.wake_at:
            return []
        demands: dict[Bundle, Demand] = {}
        for need in self._needs.values():
            demands[need.bundle] = max(need.demand, demands.get(need.bundle, Demand.NONE))
        work = [*self._stop_needless(), *self._cache.plan(demands, now), *self._start(now)]
        retries = (tries.due for need in self._needs.values() for tries in need.waiting.values())
        timers = (at for at in (*retries, *self._cache.timers()) if at > now)
        self.wake_at = min(timers, default=math.inf)
        return work

    def _stop_needless(self) -> Iterator[Stop]:
        for transfer in list(self._running):
            if not ((need := self._needs.get(transfer.attempt)) and transfer in need.waiting):
                del self._running[transfer]
                yield Stop(transfer)

    def _start(self, now: float) -> Iterator[Transfer]:
        """Bundles share the transfers equally, so an array counts once. Then its attempts do."""
        queues = {
            key: (t for t, tries in need.waiting.items() if tries.due <= now)
            for key, need in self._needs.items()
            if need.waiting and self._cache.entries[need.bundle].whole
        }
        by_bundle = Counter(transfer.bundle for transfer in self._running)
        while queues and len(self._running) < TRANSFERS:
            key = min(queues, key=lambda k: (by_bundle[self._needs[k].bundle], self._needs[k].turn))
            need = self._needs[key]
            if by_bundle[need.bundle] >= TRANSFERS_OF_A_BUNDLE:
                return
            if transfer := next((t for t in queues[key] if t not in self._running), None):
                self._turns = need.turn = self._turns + 1
                self._running[transfer] = None
                by_bundle[need.bundle] += 1
                yield transfer
            else:
                del queues[key]


def _fault(pod: str, failure: Failure) -> Cause:
    return cause(_REASONS[failure.gravity], f"pod {pod} can't get its workdir: {failure.message}")


def _why_waiting(pods: int, download: Entry, failures: Mapping[str, Failure]) -> Cause:
    if failures:
        name = min(failures)
        why = f"trying again for pod {name}: {failures[name].message}"
    elif download.whole:
        why = "the agent is unpacking it"
    else:
        why = "the agent is downloading it"
    who = "1 pod waits" if pods == 1 else f"{pods} pods wait"
    return cause(delivery.PENDING, f"{who} for the workdir; {why}")
