"""Computes each workload's status from its placement and the agents' reports, and stores it."""

import math
from itertools import islice

from hyperfed.v1 import aggregator_pb2 as pb
from hyperfed_hub.assignments.manifests import orders
from hyperfed_hub.model.reports import ChildReport, Presence, Report
from hyperfed_services.controllers.child_reports import ChildReports
from hyperfed_services.runtime.clock import Clock, Timer
from hyperfed_services.runtime.pacing import Wake, pause_after
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.leadership import Leadership
from hyperfed_services.store.listers import Listers
from hyperfed_services.wire import agent_messages

_BYTES_PER_SECOND = 1 << 20
"""Paces the writes, so that the pods of a huge job can't fill etcd's history with its status."""
_FIRST_STATUS_SECONDS = 0.4
_BATCH = 100
_BACKLOG_PER_SECOND = 1000


class Aggregator:
    def __init__(self, listers: Listers, leadership: Leadership, clock: Clock) -> None:
        self._clock = clock
        self._listers, self._leadership = listers, leadership
        self._reports = ChildReports(listers)
        self._dirty: dict[str, None] = {}
        self._fresh: dict[str, float] = {}
        """Workloads whose first status is put off, and until when."""
        self._timer: Timer | None = None
        self._wake = Wake(clock)
        self._backlog = dict.fromkeys(listers.statuses)
        """Statuses that are probably right, as after a restart.

        They are checked at a limited rate.
        """
        self._backlog_due = 0.0
        listers.listen(self._on_delta)
        self._backlog, self._dirty = self._backlog | self._dirty, {}

    def close(self) -> None:
        self._listers.unlisten(self._on_delta)

    def _touch(self, uid: str) -> None:
        self._fresh.pop(uid, None)
        self._dirty[uid] = None
        self._wake.set()

    def _touch_placed(self, uid: str) -> None:
        """Delays a job's first status briefly, so that its early steps cost one write.

        Until a member reports, readers compute the same status from the placement.
        """
        listers = self._listers
        placement = listers.placements.get(uid)
        if not placement or placement.outcome or uid in listers.statuses:
            self._touch(uid)
        else:
            self._fresh.setdefault(uid, self._clock.monotonic() + _FIRST_STATUS_SECONDS)
            self._set_timer()

    def _set_timer(self) -> None:
        if self._fresh and not self._timer:
            self._timer = self._clock.call_later(_FIRST_STATUS_SECONDS, self._touch_fresh)

    def _touch_fresh(self) -> None:
        self._timer, now = None, self._clock.monotonic() + 0.01  # Timers may be early.
        for uid in [uid for uid, due in self._fresh.items() if due <= now]:
            self._touch(uid)
        self._set_timer()

    def _on_delta(self, delta: Delta) -> None:
        placements, statuses = self._listers.placements, self._listers.statuses
        for uid in delta.placements:
            self._touch_placed(uid)
        for stored in (stored for pair in delta.objects for stored in pair):
            # Without either there is nothing to write, or to delete.
            if stored and (stored.uid in placements or stored.uid in statuses):
                self._touch(stored.uid)
        if delta.of_clusters:
            for name in self._reports.by_cluster.keys() - self._listers.catalog.clusters:
                del self._reports.by_cluster[name]

    def report(self, cluster: str, report: Report) -> None:
        self._reports.add(cluster, report)
        for id_, child in report.children.items():
            if report.full and id_.uid in self._listers.statuses:
                self._backlog[id_.uid] = None
                self._wake.set()
            elif id_.uid in self._listers.placements:
                bare = child and child.presence is Presence.PRESENT and not child.phase
                (self._touch_placed if bare else self._touch)(id_.uid)

    def disconnect(self, cluster: str) -> None:
        """Keeps the cluster's last reports."""

    async def run(self) -> None:
        while True:
            self._wake.clear()
            backlog_wait = (
                self._backlog_due - self._clock.monotonic() if self._backlog else math.inf
            )
            if not self._dirty and backlog_wait > 0:
                if self._backlog:
                    self._wake.set_within(backlog_wait)
                await self._wake.wait()
                continue
            if backlog_wait <= 0:
                self._take_from_backlog()
            txn, uids = self._next_batch()
            started = self._clock.monotonic()
            if txn.writes and not await self._leadership.commit(txn):
                self._dirty |= dict.fromkeys(uids)
            size = sum(len(value or b"") for value in txn.writes.values())
            pause = 0 if len(self._dirty) >= _BATCH else pause_after(len(txn.writes))
            await self._clock.sleep(
                max(size / _BYTES_PER_SECOND - (self._clock.monotonic() - started), pause)
            )

    def _take_from_backlog(self) -> None:
        uids = [self._backlog.popitem()[0] for _ in range(min(_BATCH, len(self._backlog)))]
        self._dirty |= dict.fromkeys(uids)
        self._backlog_due = self._clock.monotonic() + len(uids) / _BACKLOG_PER_SECOND

    def _next_batch(self) -> tuple[Txn, list[str]]:
        txn, uids = Txn(), []
        for uid in list(islice(self._dirty, _BATCH)):
            writes = self._writes(uid)
            if not txn.has_room_for(writes):
                break
            txn.writes |= writes
            uids.append(uid)
            del self._dirty[uid]
        return txn, uids

    def _writes(self, uid: str) -> dict[str, bytes | None]:
        if uid in self._listers.arrays:  # Its driver writes its status.
            return {}
        if (status := self._reports.status(uid)) == self._listers.statuses.get(uid):
            return {}
        return {fmt.key(fmt.STATUSES, uid): None if status is None else fmt.encode(status)}

    def reports(self, uid: str) -> list[ChildReport]:
        """Returns the reports on a workload's present attempts, each from its assigned cluster."""
        placement = self._listers.placements.get(uid)
        found = (
            self._reports.of_child(uid, child)
            for child in (placement.children.values() if placement else ())
        )
        return [report for report in found if report]

    def strays(self, only_cluster: str) -> list[pb.Stray]:
        known = {
            (order.cluster, order.id)
            for placement in self._listers.placements.values()
            for order in orders(placement)
        }
        return [
            pb.Stray(
                cluster=cluster,
                id=agent_messages.attempt_message(id_),
                object=agent_messages.ref_message(report.object),
                phase=report.phase,
            )
            for cluster, reports in sorted(self._reports.by_cluster.items())
            if only_cluster in ("", cluster)
            for id_, report in sorted(reports.items())
            if report.presence is Presence.PRESENT and (cluster, id_) not in known
        ]
