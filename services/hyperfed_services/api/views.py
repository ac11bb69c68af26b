"""Objects as clients see them: what is stored, with its status and resource version."""

import time
from collections.abc import Mapping

from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import Workload
from hyperfed.registry import CLUSTER, HYPERJOB, QUEUE, SECRET
from hyperfed_hub.derived import derived_policies
from hyperfed_hub.insight import Insight
from hyperfed_hub.records import Placement
from hyperfed_hub.rollup import roll_up, timestamp
from hyperfed_services.controller import Controller
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Name, Stored
from hyperfed_services.store.mirror import Mirror

HIDDEN = "<hidden>"
"""Stands for a Secret's value. It isn't base64, so applying it back is refused."""


class Views:
    def __init__(
        self, mirror: Mirror, controller: Controller, last_heard: Mapping[str, float]
    ) -> None:
        self._mirror, self._controller, self._last_heard = mirror, controller, last_heard
        self._insight = Insight(controller.scheduler)

    def version(self, stored: Stored) -> int:
        keys = [fmt.key(fmt.SUMMARIES, stored.name[1])] if stored.kind is CLUSTER else []
        if stored.workload:
            keys = [fmt.key(section, stored.uid) for section in (fmt.PLACEMENTS, fmt.STATUSES)]
        return max(stored.revision, *map(self._mirror.revision_of, keys), 0)

    def bare(self, stored: Stored) -> Json:
        """Without its status."""
        metadata = stored.object["metadata"] | {"resourceVersion": str(self.version(stored))}
        obj = stored.object | {"metadata": metadata}
        if stored.kind is SECRET:
            obj["data"] = dict.fromkeys(obj.get("data", ()), HIDDEN)
        return obj

    def full(self, stored: Stored, *, explained: bool = True) -> Json:
        obj, name = self.bare(stored), stored.name[1]
        if stored.workload:
            obj["status"] = self._workload_status(stored.workload, explained)
        elif stored.kind is CLUSTER:
            obj["status"] = self._controller.cluster_status(name) | self._age(name)
            obj["status"]["jobs"] = self._insight.jobs_on(name)
        elif stored.kind is QUEUE:
            obj["status"] = self._insight.queue_status(name)
        return obj

    def _age(self, cluster: str) -> Json:
        heard = self._last_heard.get(cluster)
        return {} if heard is None else {"reportAgeSeconds": round(time.time() - heard)}

    def _workload_status(self, workload: Workload, explained: bool) -> Json:
        uid = workload.uid
        placement = self._mirror.placements.get(uid) or Placement(uid, workload.namespace)
        status = self._mirror.plain[fmt.STATUSES].get(uid)
        if not status or status["observedGeneration"] != workload.generation:
            status = roll_up(workload, placement, lambda _: None, status or {})
        placed = {(c.group, c.index) for c in placement.children.values() if c.placed}
        children = [
            self._live(child) if (child.get("group", ""), child["index"]) in placed else child
            for child in status["children"]
        ]
        events = [
            {
                "time": timestamp(event.at),
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message,
            }
            for event in placement.events
        ]
        waiting = self._insight.waiting(uid) if explained else None
        extra = {"children": children, "events": events, "waiting": waiting}
        return status | {field: value for field, value in extra.items() if value}

    def _live(self, child: Json) -> Json:
        cluster = child.get("cluster", "")
        member = self._controller.state.members.get(cluster)
        if not cluster or (member and member.ready):
            return child | self._age(cluster)
        message = f"{cluster} isn't reporting; this was last {child['phase']}"
        return child | self._age(cluster) | {"phase": "Unknown", "message": message}

    def derived_policies(self, namespace: str) -> dict[Name, Json]:
        return {
            (stored.name[0], policy["metadata"]["name"]): policy
            for stored in self._mirror.objects[HYPERJOB].values()
            if stored.workload and namespace in ("", stored.name[0])
            for policy in derived_policies(stored.workload, self._mirror.placements.get(stored.uid))
        }
