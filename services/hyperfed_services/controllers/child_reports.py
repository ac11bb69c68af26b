"""Keeps the agents' latest reports on children, and computes workloads' statuses from them.

It does no I/O, so the simulation runs the same code as the aggregator.
"""

from functools import partial

from hyperfed.jsontypes import Json
from hyperfed_hub.cache.cluster_info import merge
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import AttemptId, ChildReport, Report
from hyperfed_hub.status.rollup import roll_up
from hyperfed_services.store.listers import Listers


class ChildReports:
    def __init__(self, listers: Listers) -> None:
        self._listers = listers
        self.by_cluster: dict[str, dict[AttemptId, ChildReport]] = {}

    def add(self, cluster: str, report: Report) -> None:
        if report.full:
            self.by_cluster[cluster] = {}
        merge(self.by_cluster.setdefault(cluster, {}), report.children)

    def of_child(self, uid: str, child: Child) -> ChildReport | None:
        """Only the cluster that has the child's present attempt is believed."""
        return self.by_cluster.get(child.cluster, {}).get(AttemptId(uid, child.key, child.attempt))

    def status(self, uid: str) -> Json | None:
        """Returns the status to store. Work that was never placed has none."""
        listers = self._listers
        stored, placement = listers.workloads.get(uid), listers.placements.get(uid)
        if not (stored and stored.workload and placement):
            return None
        last = listers.statuses.get(uid, {})
        return roll_up(stored.workload, placement, partial(self.of_child, uid), last)
